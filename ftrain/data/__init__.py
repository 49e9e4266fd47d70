"""From files to tokens, and from a seed and a position to the rows of a batch."""
