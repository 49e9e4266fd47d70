"""Detects a data file's format, and reads the records or tokens in it."""
