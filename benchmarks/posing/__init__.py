"""Generating and building a GPU's kernels on a machine that has none, for `make kernels` and the tests.

It answers torch's and Triton's questions about the GPU itself, so it rests on many of their private names.
"""
