"""Optimizers as chains of pure transforms, written as if the tree of parameters were not sharded."""

from ftrain.optim.optimizers import NO_DECAY, adamw, agd, clip_by_global_norm, descend, sgd
from ftrain.optim.orthogonal import muon
from ftrain.optim.schedules import Schedule, constant, cosine, linear, wsd
from ftrain.optim.transform import Transform, averaged, by_path, chain, ema, global_norm, tree_sum

__all__ = [
    "NO_DECAY",
    "Schedule",
    "Transform",
    "adamw",
    "agd",
    "averaged",
    "by_path",
    "chain",
    "clip_by_global_norm",
    "constant",
    "cosine",
    "descend",
    "ema",
    "global_norm",
    "linear",
    "muon",
    "sgd",
    "tree_sum",
    "wsd",
]
