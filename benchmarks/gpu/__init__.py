"""`make bench-gpu`: the GPU tests, and ftrain beside its peers on one card."""
