"""The three collectives, alike inside graphs and on the host. Each starts, and returns how to finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ftrain.core.torch_internals import collectives, cpu_timeout, process_group

Finish = Callable[[], Tensor]

SWAP = "swap"
"""A send to one other rank, and a receive of as many bytes from it."""

# Up to this many elements received, one round of swaps beats the two of gloo's all-reduce.
_SMALL = 1 << 17
# A pipeline's own sends have tag 0.
_TAG = 1


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    swaps: bool = False


class Wire(NamedTuple):
    """The operation that torch is asked for, the elements handed to each call, and all that are held meanwhile."""

    op: str
    sent: int
    held: int
    calls: int = 1


def gather_wire(numel: int, group: Group) -> Wire:
    held = numel * group.size
    return Wire(SWAP, numel, held, group.size - 1) if group.swaps else Wire("all_gather", numel, held)


def scatter_wire(numel: int, group: Group) -> Wire:
    """`numel` is one rank's part."""
    if group.swaps:
        return Wire(SWAP, numel, numel * (2 * group.size - 1), group.size - 1)
    return Wire("reduce_scatter", numel * group.size, numel * (1 + group.size))


def sum_wire(numel: int, group: Group) -> Wire:
    is_small = group.swaps and numel * (group.size - 1) <= _SMALL
    return Wire(SWAP, numel, numel * (1 + group.size), group.size - 1) if is_small else Wire("all_reduce", numel, numel)


def start_gather(x: Tensor, group: Group, stacked: Tensor | None = None) -> Finish:
    """Every rank's `x`, stacked. If `stacked` is given, `x` may be this rank's row of it, which spares a copy."""
    x = x.contiguous()
    if not group.swaps:
        gather = (
            collectives.all_gather_into_tensor
            if stacked is None
            else partial(collectives.all_gather_into_tensor_out, out=stacked)
        )
        pending = gather(x[None], group.size, group.name)
        return lambda: collectives.wait_tensor(pending)
    rows = x.new_empty(group.size, *x.shape) if stacked is None else stacked
    own, wait = _start_swaps([x] * group.size, lambda peer, _: rows[peer], group)
    rows[own].copy_(x)
    return lambda: wait() or rows


def start_scatter(parts: Tensor, group: Group) -> Finish:
    """For rank i, the sum of every rank's `parts[i]`."""
    parts = parts.contiguous()
    if not group.swaps:
        pending = collectives.reduce_scatter_tensor(parts, "sum", group.size, group.name)
        return lambda: collectives.wait_tensor(pending)[0]
    theirs = parts.new_empty(group.size - 1, *parts.shape[1:])
    own, wait = _start_swaps(parts.unbind(), lambda _, number: theirs[number], group)
    return lambda: wait() or (theirs[0] if group.size == 2 else theirs.sum(0)).add_(parts[own])


def start_sum(x: Tensor, group: Group) -> Finish:
    """The sum of every rank's `x`, the same to the bit on all. It may overwrite `x`."""
    if sum_wire(x.numel(), group).op == SWAP:
        finish = start_gather(x, group)
        return lambda: finish().sum(0, dtype=x.dtype)
    pending = collectives.all_reduce_(x, "sum", group.name)
    return lambda: collectives.wait_tensor(pending)


def _start_swaps(
    outgoing: Sequence[Tensor], place: Callable[[int, int], Tensor], group: Group
) -> tuple[int, Callable[[], Any]]:
    """This rank's index, and how to wait. `place` is given a peer's index, and its number among the peers."""
    ranks = process_group(group.name)
    own = ranks.rank()
    peers = [(own + shift) % group.size for shift in range(1, group.size)]
    works = [ranks.recv([place(peer, number)], peer, _TAG) for number, peer in enumerate(peers)]
    works += [ranks.send([outgoing[peer]], peer, _TAG) for peer in peers]

    def wait() -> None:
        while works:
            works.pop().wait(cpu_timeout(ranks))

    return own, wait
