"""The data pipeline: turns files into tokens, and a seed and a position into the rows of a batch."""
