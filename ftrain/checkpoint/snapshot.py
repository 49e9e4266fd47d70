"""Chooses the shards that each rank saves, and copies them so that training can continue while they are written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from ftrain.backends import backend_for
from ftrain.checkpoint.reading import own_box
from ftrain.core.box import Box
from ftrain.core.placements import local

_ALIGN = 64


@dataclass(frozen=True)
class Part:
    """One shard to save: the path and full shape of its tensor, and its own box and values."""

    path: str
    shape: tuple[int, ...]
    box: Box
    values: Tensor


def own_parts(tensors: Mapping[str, Tensor], rank: int) -> list[Part]:
    """Returns the shards that this rank saves.

    Replicas take turns at saving tensors, from the largest down. Each rank works out its turns without communicating.
    """
    turns = {path: turn for turn, path in enumerate(sorted(tensors, key=lambda path: (-tensors[path].numel(), path)))}
    parts = []
    for path, x in tensors.items():
        if (box := own_box(path, x)) is None:
            continue
        replica, replicas = (0, 1) if isinstance(x, DTensor) else (rank, 1)
        if isinstance(x, DTensor):
            axes = zip(x.placements, x.device_mesh.shape, x.device_mesh.get_coordinate() or (), strict=True)
            for size, index in ((size, index) for placement, size, index in axes if isinstance(placement, Replicate)):
                replica, replicas = replica * size + index, replicas * size
        if replica == turns[path] % replicas:
            parts.append(Part(path, tuple(x.shape), box, local(x).detach()))
    return parts


class Snapshots:
    """Host buffers for snapshots. They are reused, because a copy into fresh memory is dominated by page faults."""

    def __init__(self) -> None:
        self._layout: object = None
        self._buffers: list[Tensor] = []

    def take(self, parts: Sequence[Part]) -> list[Part]:
        """Returns copies of `parts` in host memory, which stay valid until the next call."""
        if (layout := [(part.values.shape, part.values.dtype) for part in parts]) != self._layout:
            self._buffers = []
            self._layout, self._buffers = layout, _buffers_for([part.values for part in parts])
        return [replace(part, values=own.copy_(part.values)) for part, own in zip(parts, self._buffers, strict=True)]


def _buffers_for(tensors: Sequence[Tensor]) -> list[Tensor]:
    buffers = {}
    for size, members in slabs([x.nbytes + -x.nbytes % _ALIGN for x in tensors]):
        # numpy asks the kernel for huge pages, which makes even the first copy quick.
        slab = backend_for(tensors[0].device.type).pinned(torch.from_numpy(np.empty(size, np.uint8)))
        for number, start in members:
            like = tensors[number]
            buffers[number] = slab[start : start + like.nbytes].view(like.dtype).view(like.shape)
    return [buffers[number] for number in range(len(tensors))]


def slabs(sizes: Sequence[int]) -> list[tuple[int, list[tuple[int, int]]]]:
    """Packs buffers into slabs whose sizes are powers of two, since torch rounds each pinned allocation up to one.

    Returns each slab's size, with the index in `sizes` and the offset of each buffer in it.
    """
    waiting, found = sorted(range(len(sizes)), key=lambda number: -sizes[number]), []
    while waiting:
        total = sum(sizes[number] for number in waiting)
        size, used, members = max(1 << total.bit_length() - 1, 1 << (sizes[waiting[0]] - 1).bit_length()), 0, {}
        for number in waiting:
            if used + sizes[number] <= size:
                members[number], used = used, used + sizes[number]
        found.append((size, list(members.items())))
        waiting = [number for number in waiting if number not in members]
    return found
