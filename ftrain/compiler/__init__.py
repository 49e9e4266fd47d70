"""Declarations and a mesh become a Plan; a Plan and a batch shape become graphs of local tensors."""
