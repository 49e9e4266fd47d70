"""Each module has `build(cell, variant, device) -> step(tokens, targets)`, for the same model and optimizer."""
