"""The shipped specs, installed as `ftrain_specs` for `ftrain init`."""
