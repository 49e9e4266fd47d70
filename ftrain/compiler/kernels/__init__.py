"""The operators that the compiler puts into graphs in place of slower ones."""
