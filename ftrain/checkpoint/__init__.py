"""Saves and loads training state in ftrain's own sharded checkpoint format."""
