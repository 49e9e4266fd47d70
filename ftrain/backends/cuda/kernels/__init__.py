"""Kernels in Triton. Only their operators import them, when called, since not every machine has Triton."""

OPTIONS = {"enable_fp_fusion": True}
"""Every launch's options. Triton warns unless it is told whether to fuse multiplications with additions."""
