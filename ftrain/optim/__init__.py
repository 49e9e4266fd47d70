"""Optimizers as chains of pure transforms over the whole logical tree."""

from ftrain.optim.optimizers import NO_DECAY, adamw, clip_by_global_norm, sgd
from ftrain.optim.schedules import Schedule, constant, cosine, linear, wsd
from ftrain.optim.transform import Transform, chain, global_norm, tree_sum

__all__ = [
    "NO_DECAY",
    "Schedule",
    "Transform",
    "adamw",
    "chain",
    "clip_by_global_norm",
    "constant",
    "cosine",
    "global_norm",
    "linear",
    "sgd",
    "tree_sum",
    "wsd",
]
