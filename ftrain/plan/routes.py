"""The collectives that take weights and gradients between layouts. The runtime runs them, and `costs` counts them.

Along each mesh axis on which a weight is whole during compute, ranks hold partial sums of its gradient.
The sum is scattered if the optimizer's layout splits the tensor on that axis, and replicated if not.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import prod

from ftrain.plan.mesh import NESTING, split_dim
from ftrain.plan.plan import Plan
from ftrain.plan.sharding import GATHERED

Dims = dict[str, int]
"""For each tensor that travels, the dimension that the axis splits."""

# Compiled kernels expect their arguments to be aligned.
_ALIGN = 16


def room(shape: Sequence[int]) -> int:
    """The elements that a tensor takes in a collective's buffer."""
    return prod(shape) + -prod(shape) % _ALIGN


def gathers(plan: Plan, paths: Sequence[str]) -> Iterator[tuple[str, Dims]]:
    """From storage to compute."""
    for axis in (axis for axis in GATHERED if plan.mesh[axis] > 1):
        if dims := {path: dim for path in paths if (dim := split_dim(plan.tensors[path].storage, axis)) is not None}:
            yield axis, dims


def moving(plan: Plan, paths: Iterable[str], final: bool) -> list[str]:
    """Before the last microbatch, only gradients whose reduction frees memory."""
    return [path for path in paths if final or plan.tensors[path].storage != plan.tensors[path].compute]


def scatters(plan: Plan, paths: Sequence[str], stored: bool) -> Iterator[tuple[str, Dims]]:
    """From compute to storage if `stored`, and else on from there to the optimizer's layout."""
    tensors = plan.tensors
    for axis in _axes(plan):
        dims = {
            path: dim
            for path in paths
            if (dim := split_dim(tensors[path].optimizer, axis)) is not None
            and split_dim(tensors[path].compute, axis) is None
            and stored == (split_dim(tensors[path].storage, axis) is not None)
        }
        if dims:
            yield axis, dims


def sums(plan: Plan, paths: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    for axis in _axes(plan):
        if whole := [path for path in paths if split_dim(plan.tensors[path].optimizer, axis) is None]:
            yield axis, whole


def tied_sums(plan: Plan, paths: Sequence[str]) -> Iterator[tuple[tuple[int, ...], list[str]]]:
    """Between the stages that share a weight."""
    for owners in sorted({plan.tensors[path].owners for path in paths}):
        if len(owners) > 1:
            yield owners, sorted(path for path in paths if plan.tensors[path].owners == owners)


def shared_updates(plan: Plan, paths: Sequence[str]) -> Dims:
    """ZeRO-1's way back, over dp, from the optimizer's layout to storage."""
    tensors = {path: tensor for path in paths if (tensor := plan.tensors[path]).trainable}
    dims = {path: split_dim(each.optimizer, "dp") for path, each in tensors.items() if each.optimizer != each.storage}
    return {path: dim for path, dim in dims.items() if dim is not None}


def _axes(plan: Plan) -> list[str]:
    return [axis for axis in NESTING if axis != "pp" and plan.mesh[axis] > 1]
