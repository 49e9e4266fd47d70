"""One file for each command, with its arguments and output. Each imports torch late, so that --help is quick."""
