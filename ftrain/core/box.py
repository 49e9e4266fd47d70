"""A rectangular part of a tensor, which describes a shard wherever shards are made, moved or stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor, given by its offset and its size along each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    def narrow(self, dim: int, start: int, size: int) -> "Box":
        """Returns the `size` slices along `dim` that begin at `start`, which counts from this box's own corner."""
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim] += start
        sizes[dim] = size
        return Box(tuple(offsets), tuple(sizes))

    def chunk(self, dim: int, parts: int, index: int) -> "Box":
        """Returns part `index` of `parts` along `dim`, cut as DTensor does: the last ones may be short or empty."""
        length = self.sizes[dim]
        step = -(-length // parts)
        start = min(index * step, length)
        return self.narrow(dim, start, min(step, length - start))

    def within(self, outer: "Box") -> "Box":
        """Returns this box with its offsets counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offsets, outer.offsets, strict=True)), self.sizes)

    def overlap(self, other: "Box") -> "Box":
        """Returns the intersection of two boxes, which may be empty."""
        pairs = list(zip(self.slices, other.slices, strict=True))
        starts = tuple(max(a.start, b.start) for a, b in pairs)
        stops = (min(a.stop, b.stop) for a, b in pairs)
        return Box(starts, tuple(max(0, stop - start) for start, stop in zip(starts, stops, strict=True)))

    def bands(self, numel: int) -> Iterator["Box"]:
        """Yields this box in slices along its first dimension, of about `numel` elements each."""
        if not self.sizes:
            yield self
            return
        rows = max(1, numel // max(1, prod(self.sizes[1:])))
        for start in range(0, self.sizes[0], rows):
            yield self.narrow(0, start, min(rows, self.sizes[0] - start))

    def indices(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Returns each element's row-major index in the full tensor of `shape`."""
        index = torch.zeros((), dtype=torch.int64, device=device)
        for part, length in zip(self.slices, shape, strict=True):
            index = index[..., None] * length + torch.arange(part.start, part.stop, device=device)
        return index


def leaves_a_rank_empty(length: int, parts: int) -> bool:
    """Returns whether cutting `length` into `parts`, as DTensor does, leaves the last part empty."""
    return Box.whole([length]).chunk(0, parts, parts - 1).numel == 0
