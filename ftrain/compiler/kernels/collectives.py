"""The three collectives, alike inside graphs and on the host. Each starts, and returns how to finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ftrain.compiler.kernels.registry import operator
from ftrain.core.torch_internals import collectives, process_group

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
            works.pop().wait()

    return own, wait


def _by_swaps(x: Tensor, kind: str, reduction: str, size: int, name: str, after: Tensor | None = None) -> Tensor:
    """A whole collective, in a graph. `after` is the one before it, which keeps the order the same on all ranks."""
    group = Group(name, size, swaps=True)
    if kind == "gather":
        return start_gather(x, group)().flatten(0, 1)
    if reduction != "sum":
        total = collectives.wait_tensor(collectives.all_reduce(x.contiguous(), reduction, name))
        return total.chunk(size)[process_group(name).rank()].clone() if kind == "scatter" else total
    if kind == "scatter":
        return start_scatter(x.unflatten(0, (size, -1)), group)()
    return start_sum(x if sum_wire(x.numel(), group).op == SWAP else x.clone().contiguous(), group)()


def _result_like(x: Tensor, kind: str, reduction: str, size: int, *_: Any, **after: Any) -> Tensor:
    rows = (
        () if not x.ndim else (len(x) * size if kind == "gather" else len(x) // size if kind == "scatter" else len(x),)
    )
    return x.new_empty((*rows, *x.shape[1:]))


by_swaps = operator(_by_swaps, _result_like)


def swaps_wire(numel: int, kind: str, reduction: str, size: int) -> Wire:
    """That of a call of `by_swaps`."""
    group = Group("", size, swaps=True)
    if kind == "gather":
        return gather_wire(numel, group)
    if reduction != "sum":
        return Wire("all_reduce", numel, numel)
    return scatter_wire(numel // size, group) if kind == "scatter" else sum_wire(numel, group)


def swapping() -> dict[Any, Callable[..., Any]]:
    """Decompositions that turn a traced graph's collectives into swaps."""
    return {
        collectives.all_gather_into_tensor.default: lambda x, size, name: by_swaps(x, "gather", "", size, name),
        collectives.reduce_scatter_tensor.default: lambda x, op, size, name: by_swaps(x, "scatter", op, size, name),
        collectives.all_reduce.default: lambda x, op, name: by_swaps(x, "sum", op, process_group(name).size(), name),
    }
