"""What each command other than `run` and `export` does, apart from how it looks on a terminal."""
