"""The collectives that take weights and gradients between layouts. The program lists them for the runtime and `costs`.

Along each mesh axis on which a weight is replicated during compute, ranks hold partial sums of its gradient. Those are
reduce-scattered if the optimizer's layout splits the tensor on that axis, and all-reduced if not.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from ftrain.plan.mesh import Layout, nesting, split_dim, without
from ftrain.plan.plan import Plan
from ftrain.plan.sharding import GATHERED

_SUMMED = ("fsdp", "efsdp", "cp", "dp", "tp")
"""The axes along which gradients may be partial sums, in the order in which they cut a dimension."""
# Compiled kernels expect their arguments to be aligned.
_ALIGN = 16


@dataclass(frozen=True, eq=False)
class Exchange:
    """One collective, for several tensors at once."""

    op: Literal["all_gather", "reduce_scatter", "all_reduce"]
    axis: str
    dims: Mapping[str, int]
    """The dimension that the axis splits, for the path of each tensor that takes part. An all-reduce ignores it."""
    numel: int
    """The number of elements in one rank's part, padding included."""
    owners: tuple[int, ...] | None = None
    """The pp coordinates that take part, for a collective between stages."""


def room(shape: Sequence[int]) -> int:
    """Returns the number of elements that a tensor takes in a collective's buffer, padded for alignment."""
    return prod(shape) + -prod(shape) % _ALIGN


def gathers(plan: Plan, paths: Sequence[str]) -> Iterator[Exchange]:
    """Yields the all-gathers that take these weights from their storage layout to their compute layout."""
    layouts = {path: plan.tensors[path].storage for path in paths}
    for axis in GATHERED:
        if dims := _split_by(axis, layouts):
            yield Exchange("all_gather", axis, dims, _numel(plan, layouts, dims))
            layouts = {path: without(layout, axis) for path, layout in layouts.items()}


def scatters_to_storage(plan: Plan, paths: Sequence[str]) -> Iterator[Exchange]:
    """Yields the reduce-scatters that take gradients from the compute layout to storage, which frees memory."""
    return _scatters(plan, paths, "compute", "storage")


def reductions(plan: Plan, paths: Sequence[str]) -> Iterator[Exchange]:
    """Yields the reduce-scatters from storage to the optimizer's layout, then the all-reduces over its replicas."""
    yield from _scatters(plan, paths, "storage", "optimizer")
    layouts = {path: plan.tensors[path].optimizer for path in paths}
    for axis in (axis for axis in _SUMMED if plan.mesh[axis] > 1):
        if whole := {path: 0 for path, on in layouts.items() if axis in nesting(on) and split_dim(on, axis) is None}:
            yield Exchange("all_reduce", axis, whole, _numel(plan, layouts, whole))


def tied_sums(plan: Plan, paths: Sequence[str]) -> Iterator[Exchange]:
    """Yields the all-reduces of gradients between the stages that share a weight."""
    for owners in sorted({plan.tensors[path].owners for path in paths}):
        tensors = {path: plan.tensors[path] for path in sorted(paths)}
        if tied := {path: each.optimizer for path, each in tensors.items() if each.owners == owners and each.is_tied}:
            yield Exchange("all_reduce", "pp", dict.fromkeys(tied, 0), _numel(plan, tied, tied), owners)


def shared_updates(plan: Plan, paths: Sequence[str]) -> Iterator[Exchange]:
    """Yields ZeRO-1's all-gather over dp, which takes updated weights from the optimizer's layout to storage."""
    layouts = {path: each.optimizer for path in paths if (each := plan.tensors[path]).optimizer != each.storage}
    if dims := _split_by("dp", layouts):
        yield Exchange("all_gather", "dp", dims, _numel(plan, layouts, dims))


def _scatters(plan: Plan, paths: Sequence[str], source: str, target: str) -> Iterator[Exchange]:
    before, after = ({path: getattr(plan.tensors[path], name) for path in paths} for name in (source, target))
    for place, axis in enumerate(_SUMMED):
        dims = {path: dim for path, dim in _split_by(axis, after).items() if split_dim(before[path], axis) is None}
        if dims:
            later = {
                path: [each for each in _SUMMED[place + 1 :] if split_dim(before[path], each) is None] for path in dims
            }
            layouts = {path: without(after[path], *later[path]) for path in dims}
            yield Exchange("reduce_scatter", axis, dims, _numel(plan, layouts, dims))


def _split_by(axis: str, layouts: Mapping[str, Layout]) -> dict[str, int]:
    return {path: dim for path, layout in layouts.items() if (dim := split_dim(layout, axis)) is not None}


def _numel(plan: Plan, layouts: Mapping[str, Layout], paths: Iterable[str]) -> int:
    return sum(room(plan.shard_shape(path, layouts[path])) for path in paths)
