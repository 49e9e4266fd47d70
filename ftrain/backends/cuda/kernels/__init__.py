"""Kernels in Triton. Only their operators import them, when called, since not every machine has Triton."""
