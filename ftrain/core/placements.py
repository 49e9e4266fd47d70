"""Small helpers for DTensors. A plain tensor counts as replicated."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

REPLICATED, PARTIAL = Replicate(), Partial()
"""Every rank holds the whole tensor; every rank holds one term of a sum that is the tensor."""


def as_dtensor(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Wraps this rank's shard of a tensor of `shape`. Since the shape is stated, shards may be uneven."""
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    # DTensor takes the shape () for none, and would go by the empty tensor that another stage has.
    local = local if len(shape) or local.numel() else local.new_empty(())
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def placement_of(x: Tensor) -> Placement:
    """Returns how `x` lies on a mesh of one axis."""
    return x.placements[0] if isinstance(x, DTensor) else REPLICATED


def settled(placement: Placement) -> Placement:
    """Returns where the gradient of such a tensor lies: that of a sum goes whole to each of its terms."""
    return REPLICATED if placement.is_partial() else placement


def local(x: Tensor) -> Tensor:
    """Returns this rank's part of `x`, as a plain tensor."""
    return x.to_local() if isinstance(x, DTensor) else x
