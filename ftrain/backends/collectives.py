"""The three collectives, alike inside graphs and on the host. Each starts, and returns how to finish."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ftrain.core.torch_internals import collectives

Finish = Callable[[], Tensor]

SWAP = "swap"
"""A send to one other rank, and a receive of as many bytes from it."""


class Wire(NamedTuple):
    """The operation that torch is asked for, the elements handed to each call, and all that are held meanwhile."""

    op: str
    sent: int
    held: int
    calls: int = 1


@dataclass(frozen=True)
class Group:
    """A process group, by its name, with torch's own collectives. Each `*_wire` says what its namesake moves."""

    name: str
    size: int

    def start_all_gather(self, x: Tensor, stacked: Tensor | None = None) -> Finish:
        """Every rank's `x`, stacked. If `stacked` is given, `x` may be this rank's row of it, which spares a copy."""
        gather = (
            collectives.all_gather_into_tensor
            if stacked is None
            else partial(collectives.all_gather_into_tensor_out, out=stacked)
        )
        pending = gather(x.contiguous()[None], self.size, self.name)
        return lambda: collectives.wait_tensor(pending)

    def start_reduce_scatter(self, parts: Tensor) -> Finish:
        """For rank i, the sum of every rank's `parts[i]`."""
        pending = collectives.reduce_scatter_tensor(parts.contiguous(), "sum", self.size, self.name)
        return lambda: collectives.wait_tensor(pending)[0]

    def start_all_reduce(self, x: Tensor) -> Finish:
        """The sum of every rank's `x`, the same to the bit on all. It may overwrite `x`."""
        pending = collectives.all_reduce_(x, "sum", self.name)
        return lambda: collectives.wait_tensor(pending)

    def all_gather_wire(self, numel: int) -> Wire:
        return Wire("all_gather", numel, numel * self.size)

    def reduce_scatter_wire(self, numel: int) -> Wire:
        """`numel` is one rank's part."""
        return Wire("reduce_scatter", numel * self.size, numel * (1 + self.size))

    def all_reduce_wire(self, numel: int) -> Wire:
        return Wire("all_reduce", numel, numel)
