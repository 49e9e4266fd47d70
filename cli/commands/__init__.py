"""One file for each command, with its arguments and its look. Each imports torch late, so that help comes at once."""
