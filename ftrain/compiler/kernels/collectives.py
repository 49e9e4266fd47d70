"""The three collectives, alike inside graphs and on the host. Each starts, and returns how to finish."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ftrain.core.torch_internals import collectives, group_size

Finish = Callable[[], Tensor]

# Below this many elements received, one exchange beats the two rounds of gloo's all-reduce.
_SMALL = 1 << 22
# Above this many, the copy for each rank that an exchange sends from costs too much memory.
_HUGE = 1 << 26


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    exchange: bool


def _exchange(parts: Tensor, group: Group) -> Tensor:
    return collectives.all_to_all_single(parts.contiguous(), [1] * group.size, [1] * group.size, group.name)


def _gathers_by_exchange(x: Tensor, group: Group) -> bool:
    return group.exchange and x.numel() * group.size <= _HUGE


def _sums_by_exchange(x: Tensor, group: Group) -> bool:
    return group.exchange and x.numel() * group.size <= _SMALL


def start_gather(x: Tensor, group: Group) -> Finish:
    """Every rank's `x`, stacked."""
    if _gathers_by_exchange(x, group):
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
    if _sums_by_exchange(x, group):
        return start_scatter(x.expand(group.size, *x.shape), group)
    pending = collectives.all_reduce_(x, "sum", group.name)
    return lambda: collectives.wait_tensor(pending)


def by_exchange() -> dict[Any, Callable[..., Any]]:
    """Decompositions that give DTensor's own collectives the same treatment."""

    def gather(x: Tensor, size: int, name: str) -> Any:
        group = Group(name, size, True)
        return start_gather(x, group)().flatten(0, 1) if _gathers_by_exchange(x, group) else NotImplemented

    def scatter(x: Tensor, op: str, size: int, name: str) -> Any:
        if op != "sum":
            return NotImplemented
        return start_scatter(x.unflatten(0, (size, -1)), Group(name, size, True))()

    def total(x: Tensor, op: str, name: str) -> Any:
        group = Group(name, group_size(name), True)
        return start_sum(x, group)() if op == "sum" and _sums_by_exchange(x, group) else NotImplemented

    return {
        collectives.all_gather_into_tensor.default: gather,
        collectives.reduce_scatter_tensor.default: scatter,
        collectives.all_reduce.default: total,
    }
