"""A parameter's declaration: its logical axes, their sizes, and how its values start."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod, sqrt

import torch
from torch import Tensor

from ftrain.core import keys
from ftrain.core.box import Box
from ftrain.core.errors import UserError

Init = float | Callable[[Tensor], Tensor]
"""A constant, or an elementwise function of values that are uniform in (-1, 1)."""


def normal(std: float) -> Init:
    return lambda u: torch.erfinv(u) * (std * sqrt(2))


def uniform(bound: float) -> Init:
    return lambda u: u * bound


@dataclass(frozen=True, init=False)
class Param:
    """`Param(mlp=704, embed=256)` is a normal(0.02) matrix; `Param(1.0, embed=256)` is all ones."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    init: Init

    def __init__(self, init: Init | None = None, /, **sizes: int) -> None:
        for axis, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise UserError(f"The axis {axis!r} of a Param has size {size!r}. Give a positive integer.")
        object.__setattr__(self, "axes", tuple(sizes))
        object.__setattr__(self, "shape", tuple(sizes.values()))
        object.__setattr__(self, "init", normal(0.02) if init is None else init)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def fill(self, shard: Tensor, box: Box, seed: int, path: str) -> None:
        """Writes the starting values of `box` into `shard`, at a cost that depends on the box alone."""
        if not callable(self.init):
            shard.fill_(self.init)
            return
        key = keys.key(seed, "init", path, device=shard.device)
        for band in box.bands(1 << 16 if shard.is_cpu else 1 << 24):
            values = keys.signed_uniform(key, band.indices(self.shape, shard.device))
            shard[band.within(box).slices] = self.init(values)
