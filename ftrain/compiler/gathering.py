"""Lets any torch operator work under tp: where DTensor has no reliable rule, its operands are all-gathered.

Each choice here goes by shapes and placements that all ranks share, so that all ranks gather together.
"""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard

from ftrain.compiler.tensor_parallel import TensorParallel
from ftrain.core.nodes import aten
from ftrain.core.placements import PARTIAL, REPLICATED, local, placement_of
from ftrain.core.torch_internals import TorchDispatchMode, mutates, pytree

_VIEWS = {aten.view, aten._unsafe_view}
_REARRANGING = {
    *(aten.alias, aten.detach, aten.clone, aten.t, aten.transpose, aten.permute, aten.unsqueeze, aten.expand),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.cat, aten.slice_backward),
}
_TAKING_UNEVEN_SHARDS = _REARRANGING | {
    *(aten._to_copy, aten.sum, aten.mean, aten.mm, aten.bmm, aten.ones_like, aten.zeros_like),
}
# DTensor runs these by code of its own, which assumes other layouts.
_UNTRUSTED = {aten.convolution, aten.convolution_backward, aten.argmax, aten.argmin, aten.embedding}
_LINEAR = _REARRANGING | {aten.sum, aten.neg}


class CannotSplitError(Exception):
    """The signal that a piece must be traced again, with all its activations replicated over tp."""


class GatheringWhereNeeded(TorchDispatchMode):
    """A dispatch mode that runs each operator on sharded DTensors where that is safe, and else on replicated ones.

    It sees every operator of a piece and of its gradient, after `einsum` and the like are broken into products.
    """

    def __init__(self, tp: TensorParallel) -> None:
        super().__init__()
        self.tp = tp
        self._unshared: dict[int, Tensor] = {}
        """The results that no view aliases, by id. Only these can be changed in place and stay sharded."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        placed = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, DTensor)]
        if not placed:
            return func(*args, **kwargs)
        is_pointwise = torch.Tag.pointwise in func.tags
        if func.overloadpacket is aten.as_strided or (
            mutates(func) and (id(args[0]) not in self._unshared or "out" in kwargs)
        ):
            raise CannotSplitError
        with torch.no_grad():
            if mutates(func):
                return self._changed(func, args, kwargs, is_pointwise)
            if func.overloadpacket in _VIEWS and not isinstance(args[1], torch.dtype):
                result = self._viewed(*args)
            else:
                result = self._computed(func, args, kwargs, placed, is_pointwise)
        if func.is_view or func.overloadpacket in _VIEWS:
            self._unshared.pop(id(args[0]), None)
        elif isinstance(result, DTensor):
            self._unshared[id(result)] = result
        return result

    def _changed(self, func: Any, args: Any, kwargs: Any, is_pointwise: bool) -> Tensor:
        """Runs an operator that changes its first argument in place, which keeps its placement."""
        x, placement = args[0], placement_of(args[0])
        others = [each for each in pytree.tree_leaves((args[1:], kwargs)) if isinstance(each, Tensor)]
        if is_pointwise and not placement.is_partial() and all(placement_of(each) == placement for each in others):
            return func(*args, **kwargs)
        (whole, *rest), kwargs = self._whole((args, kwargs))
        part = func(whole.clone(), *rest, **kwargs)[self.tp.box(x.shape, placement).slices]
        local(x).copy_(part * (self.tp.index == 0) if placement.is_partial() else part)
        return x

    def _whole(self, values: Any) -> Any:
        return pytree.tree_map_only(DTensor, lambda x: self.tp.unwrap(x.detach(), REPLICATED), values)

    def _computed(self, func: Any, args: Any, kwargs: Any, placed: Sequence[Tensor], is_pointwise: bool) -> Any:
        if not _keeps_partial_sums(func, args, kwargs):
            args, kwargs = pytree.tree_map_only(DTensor, self._summed, (args, kwargs))
        is_split = any(placement_of(x) != REPLICATED for x in placed)
        is_trusted = func.overloadpacket not in _UNTRUSTED and is_split and all(map(self._is_even, placed))
        if is_pointwise or func.overloadpacket in _TAKING_UNEVEN_SHARDS or is_trusted:
            # DTensor has no one kind of error for an operator that it cannot split.
            with suppress(Exception):
                result = func(*args, **kwargs)
                if all(_is_plain(placement_of(x)) for x in pytree.tree_leaves(result)):
                    return result
        args, kwargs = self._whole((args, kwargs))
        return pytree.tree_map_only(Tensor, lambda x: self.tp.wrap(x, REPLICATED, x.shape), func(*args, **kwargs))

    def _viewed(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Reshapes a DTensor. It stays sharded if the split dimension begins a new one, and no shard changes."""
        shape = [x.numel() // -prod(shape) if size == -1 else size for size in shape]
        before = after = placement_of(x)
        if isinstance(before, Shard):
            length, ranks = x.shape[before.dim], self.tp.size
            begun = (dim for dim in range(len(shape)) if prod(shape[:dim]) == prod(x.shape[: before.dim]))
            kept = (dim for dim in begun if shape[dim] == length or shape[dim] % ranks == length % ranks == 0)
            before, after = next(((before, Shard(dim)) for dim in kept), (REPLICATED, REPLICATED))
        return self.tp.wrap(self.tp.unwrap(x.detach(), before).reshape(self.tp.box(shape, after).sizes), after, shape)

    def _summed(self, x: Tensor) -> Tensor:
        return self.tp.wrap(self._whole(x), REPLICATED, x.shape) if placement_of(x).is_partial() else x

    def _is_even(self, x: Tensor) -> bool:
        return not isinstance(split := placement_of(x), Shard) or x.shape[split.dim] % self.tp.size == 0


def _is_plain(placement: Placement) -> bool:
    """Returns whether a placement is a shard, replicated or a partial sum: no strided shard, partial mean or max."""
    return type(placement) is Shard or placement in (REPLICATED, PARTIAL)


def _keeps_partial_sums(func: Any, args: Any, kwargs: Any) -> bool:
    """Returns whether DTensor can be trusted to run this operator on partial sums that are not yet all-reduced.

    For `x + 1`, some releases add 1 on every rank.
    """
    kind = func.overloadpacket
    if kind in (aten.add, aten.sub):
        return all(isinstance(x, DTensor) for x in args[:2])
    if kind in (aten.mul, aten.div):
        return not kwargs and not placement_of(args[1]).is_partial()
    return kind in _LINEAR or (kind is aten._to_copy and kwargs.get("dtype", torch.float32).is_floating_point)
