"""The three collectives, alike inside graphs and on the host. Each starts, and returns how to finish."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ftrain.core.torch_internals import collectives, group_size

Finish = Callable[[], Tensor]

# Below this many elements received, one exchange beats the two rounds of gloo's all-reduce.
_SMALL = 1 << 22
# Above this many, the copy for each rank that an exchange sends from costs too much memory.
_HUGE = 1 << 26
_EXCHANGE = "all_to_all"


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    exchange: bool


def _exchange(parts: Tensor, group: Group) -> Tensor:
    return collectives.all_to_all_single(parts.contiguous(), [1] * group.size, [1] * group.size, group.name)


class Wire(NamedTuple):
    """The operation that torch is asked for, with the elements handed in, and those of a new result."""

    op: str
    sent: int
    received: int


def gather_wire(numel: int, group: Group) -> Wire:
    by_exchange = group.exchange and numel * group.size <= _HUGE
    return Wire(_EXCHANGE, *[numel * group.size] * 2) if by_exchange else Wire("all_gather", numel, numel * group.size)


def scatter_wire(numel: int, group: Group) -> Wire:
    """`numel` is one rank's part."""
    return (
        Wire(_EXCHANGE, *[numel * group.size] * 2)
        if group.exchange
        else Wire("reduce_scatter", numel * group.size, numel)
    )


def sum_wire(numel: int, group: Group) -> Wire:
    return (
        scatter_wire(numel, group) if group.exchange and numel * group.size <= _SMALL else Wire("all_reduce", numel, 0)
    )


def start_gather(x: Tensor, group: Group) -> Finish:
    """Every rank's `x`, stacked."""
    if gather_wire(x.numel(), group).op == _EXCHANGE:
        pending = _exchange(x.expand(group.size, *x.shape), group)
    else:
        pending = collectives.all_gather_into_tensor(x[None].contiguous(), group.size, group.name)
    return lambda: collectives.wait_tensor(pending)


def start_scatter(parts: Tensor, group: Group) -> Finish:
    """For rank i, the sum of every rank's `parts[i]`."""
    if group.exchange:
        pending = _exchange(parts, group)
        return lambda: collectives.wait_tensor(pending).sum(0)
    pending = collectives.reduce_scatter_tensor(parts.contiguous(), "sum", group.size, group.name)
    return lambda: collectives.wait_tensor(pending)[0]


def start_sum(x: Tensor, group: Group) -> Finish:
    """The sum of every rank's `x`, the same to the bit on all. It may overwrite `x`."""
    if sum_wire(x.numel(), group).op == _EXCHANGE:
        return start_scatter(x.expand(group.size, *x.shape), group)
    pending = collectives.all_reduce_(x, "sum", group.name)
    return lambda: collectives.wait_tensor(pending)


def by_exchange() -> dict[Any, Callable[..., Any]]:
    """Decompositions that give DTensor's own collectives the same treatment."""

    def gather(x: Tensor, size: int, name: str) -> Any:
        group = Group(name, size, True)
        return (
            start_gather(x, group)().flatten(0, 1) if gather_wire(x.numel(), group).op == _EXCHANGE else NotImplemented
        )

    def scatter(x: Tensor, op: str, size: int, name: str) -> Any:
        if op != "sum":
            return NotImplemented
        return start_scatter(x.unflatten(0, (size, -1)), Group(name, size, True))()

    def total(x: Tensor, op: str, name: str) -> Any:
        group = Group(name, group_size(name), True)
        return start_sum(x, group)() if op == "sum" and sum_wire(x.numel(), group).op == _EXCHANGE else NotImplemented

    return {
        collectives.all_gather_into_tensor.default: gather,
        collectives.reduce_scatter_tensor.default: scatter,
        collectives.all_reduce.default: total,
    }
