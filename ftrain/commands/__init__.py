"""The work behind the commands, apart from their arguments and terminal output. Training itself is in `trainer`."""
