"""Each module has `build(cell, variant) -> step(tokens, targets)`, for the same model and optimizer."""
