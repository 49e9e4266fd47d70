"""A traced graph's collectives as one operator of ours, which runs them as swaps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ftrain.compiler.kernels.collectives import (
    SWAP,
    Group,
    Wire,
    gather_wire,
    scatter_wire,
    start_gather,
    start_scatter,
    start_sum,
    sum_wire,
)
from ftrain.compiler.kernels.registry import operator
from ftrain.core.torch_internals import collectives, process_group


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
    return start_sum(
        x if sum_wire(x.numel(), group).op == SWAP else x.clone(memory_format=torch.contiguous_format), group
    )()


def _result_like(x: Tensor, kind: str, reduction: str, size: int, *_: Any, **after: Any) -> Tensor:
    if kind == "sum":
        return x.new_empty(x.shape)
    return x.new_empty(len(x) * size if kind == "gather" else len(x) // size, *x.shape[1:])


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
