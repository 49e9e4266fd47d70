"""What kind of file this is, and the records or tokens in it."""
