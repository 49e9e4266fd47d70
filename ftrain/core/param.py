"""A parameter's declaration: its logical axes, their sizes, and how its values start."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod, sqrt

import torch
from torch import Tensor

from ftrain.core import keys
from ftrain.core.box import Box
from ftrain.core.errors import UserError

Init = float | Tensor | Callable[[Tensor], Tensor]
"""A constant, the values themselves, or an elementwise function of values that are uniform in (-1, 1)."""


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
        if isinstance(init, Tensor) and init.shape != tuple(sizes.values()):
            raise UserError(
                f"A Param with the axes {sizes} starts from a tensor of shape {list(init.shape)}. Make them agree."
            )
        object.__setattr__(self, "axes", tuple(sizes))
        object.__setattr__(self, "shape", tuple(sizes.values()))
        object.__setattr__(self, "init", normal(0.02) if init is None else init)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def sides(self) -> tuple[dict[str, int], dict[str, int]]:
        """As a matrix, its output axes and its input axes. One that makes "embed", or a module's, has one output."""
        axes = list(zip(self.axes, self.shape, strict=True))
        cut = 1 if self.axes[0] in ("embed", "rank", "dim0") else -1
        return dict(axes[:cut]), dict(axes[cut:])

    def starting_at(self, values: Tensor) -> "Param":
        return Param(values, **dict(zip(self.axes, self.shape, strict=True)))

    def fill(self, shard: Tensor, box: Box, seed: int, path: str, at_once: int = 1 << 16) -> None:
        """Writes the starting values of `box` into `shard`, at a cost that depends on the box alone."""
        if isinstance(self.init, Tensor):
            shard.copy_(self.init[box.slices])
            return
        if not callable(self.init):
            shard.fill_(self.init)
            return
        key = keys.key(seed, "init", path, device=shard.device)
        for band in box.bands(at_once):
            values = keys.signed_uniform(key, band.indices(self.shape, shard.device))
            shard[band.within(box).slices] = self.init(values)
