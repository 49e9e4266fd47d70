"""Collectives, in graphs or outside them. Each returns a function that waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ftrain.core.torch_internals import collectives

Finish = Callable[[], Tensor]

SWAP = "swap"
"""The name of the operation that sends to one other rank, and receives as many bytes from it."""


class Wire(NamedTuple):
    """The cost of a collective: torch's operation, the elements sent per call and held in all, and the calls."""

    op: str
    sent: int
    held: int
    calls: int = 1


@dataclass(frozen=True)
class Group:
    """A process group, by name, with torch's own collectives. Each `*_wire` method returns a collective's cost."""

    name: str
    size: int

    def start_all_gather(self, x: Tensor, stacked: Tensor | None = None) -> Finish:
        """Starts an all-gather, whose result is every rank's `x`, stacked along a new first dimension.

        If `stacked` is given, it takes the result, and `x` may be this rank's row of it, which spares a copy.
        """
        gather = (
            collectives.all_gather_into_tensor
            if stacked is None
            else partial(collectives.all_gather_into_tensor_out, out=stacked)
        )
        pending = gather(x.contiguous()[None], self.size, self.name)
        return lambda: collectives.wait_tensor(pending)

    def start_reduce_scatter(self, parts: Tensor) -> Finish:
        """Starts a reduce-scatter, whose result on rank i is the sum of every rank's `parts[i]`."""
        pending = collectives.reduce_scatter_tensor(parts.contiguous(), "sum", self.size, self.name)
        return lambda: collectives.wait_tensor(pending)[0]

    def start_all_reduce(self, x: Tensor) -> Finish:
        """Starts an all-reduce, whose result is the sum of all `x`, bitwise equal on all ranks.

        It may overwrite `x`.
        """
        pending = collectives.all_reduce_(x, "sum", self.name)
        return lambda: collectives.wait_tensor(pending)

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Finish:
        """Starts an all-to-all, in which `sent[i]` rows of `x` go to rank i, and `received[i]` come from it."""
        pending = collectives.all_to_all_single(x.contiguous(), received, sent, self.name)
        return lambda: collectives.wait_tensor(pending)

    def all_gather_wire(self, numel: int) -> Wire:
        return Wire("all_gather", numel, numel * self.size)

    def reduce_scatter_wire(self, numel: int) -> Wire:
        """Returns the cost of a reduce-scatter that leaves each rank `numel` elements."""
        return Wire("reduce_scatter", numel * self.size, numel * (1 + self.size))

    def all_reduce_wire(self, numel: int) -> Wire:
        return Wire("all_reduce", numel, numel)
