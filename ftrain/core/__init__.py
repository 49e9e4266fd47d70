"""The types that models, optimizers and the compiler share: trees, declarations, random keys and the state."""
