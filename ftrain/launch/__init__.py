"""Starts ranks, or joins those of torchrun or Slurm, and turns signals into a request to stop."""
