"""The Plan: where every tensor lives and every piece runs, and each rank's program. It is plain data."""
