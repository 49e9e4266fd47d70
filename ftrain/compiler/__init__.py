"""Turns a Plan and the shape of a batch into graphs of each rank's local tensors."""
