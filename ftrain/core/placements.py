"""Small helpers for DTensors. A plain tensor counts as replicated."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

REPLICATED, PARTIAL = Replicate(), Partial()
"""The placements in which each rank holds the full tensor, and in which each holds a partial sum of it."""


def as_dtensor(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Wraps this rank's shard of a tensor of `shape`. Since the shape is stated, shards may be uneven."""
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    # DTensor reads the shape () as "not given", and would take the shape of another stage's empty shard.
    local = local if len(shape) or local.numel() else local.new_empty(())
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def placement_of(x: Tensor) -> Placement:
    """Returns the placement of `x` on a mesh of one axis. A plain tensor counts as replicated."""
    return x.placements[0] if isinstance(x, DTensor) else REPLICATED


def gradient_placement(placement: Placement) -> Placement:
    """Returns the placement of the gradient of such a tensor: the same one, or replicated for a partial sum."""
    return REPLICATED if placement.is_partial() else placement


def local(x: Tensor) -> Tensor:
    """Returns this rank's part of `x`, as a plain tensor."""
    return x.to_local() if isinstance(x, DTensor) else x
