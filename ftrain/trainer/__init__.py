"""`ftrain run`: from a spec to a finished run folder."""
