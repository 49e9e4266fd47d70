"""What models, optimizers and the compiler all speak: trees, declarations, keys and state."""
