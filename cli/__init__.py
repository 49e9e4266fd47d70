"""The `ftrain` command. Each subcommand parses, calls the library, and prints."""
