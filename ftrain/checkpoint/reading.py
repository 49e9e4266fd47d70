"""Fills sharded tensors from stored ones, of which any box (a rectangular slice) can be read."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from ftrain.core.box import Box
from ftrain.core.errors import UserError
from ftrain.core.placements import local
from ftrain.runtime.hosts import hosts

Read = Callable[[Box, Tensor], None]
"""A function that copies a box of one stored part into a tensor. The box's offsets are relative to that part."""


@dataclass(frozen=True)
class Stored:
    """A tensor that is read on demand, made of parts that each have a box and a function that reads from it."""

    shape: tuple[int, ...]
    parts: Sequence[tuple[Box, Read]]

    @staticmethod
    def of(shape: Sequence[int], fetch: Callable[[], Tensor]) -> "Stored":
        """Returns a stored tensor of one part. Each read calls `fetch` for the whole tensor, ideally memory-mapped."""

        def read(box: Box, out: Tensor) -> None:
            out.copy_(fetch()[box.slices])

        return Stored(tuple(shape), [(Box.whole(shape), read)])

    def read(self, box: Box, out: Tensor) -> Tensor:
        """Copies `box` of the full tensor into `out`, and returns `out`."""
        for part, read in self.parts:
            if (shared := part.overlap(box)).numel:
                read(shared.within(part), out[shared.within(box).slices])
        return out

    def whole(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.read(Box.whole(self.shape), torch.empty(self.shape, dtype=dtype))


Tensors = Mapping[str, Stored]
"""Stored tensors, by their paths."""


def is_distributed(tensors: Mapping[str, Tensor]) -> bool:
    return any(isinstance(x, DTensor) for x in tensors.values())


def own_box(path: str, x: Tensor) -> Box | None:
    """Returns the part of `x` that this rank holds, or None if it holds nothing."""
    box = Box.whole(x.shape)
    if isinstance(x, DTensor):
        if (place := x.device_mesh.get_coordinate()) is None:
            return None
        for placement, parts, index in zip(x.placements, x.device_mesh.shape, place, strict=True):
            if type(placement) is Shard:
                box = box.chunk(placement.dim, parts, index)
            elif not isinstance(placement, Replicate):
                raise UserError(f"{path} is placed as {placement}. Redistribute it to Shard or Replicate.")
    return box if box.numel else None


def fill(targets: Mapping[str, Tensor], source: Mapping[str, Stored], threads: int = 1) -> None:
    """Fills `targets` from `source` in place. Each rank reads its own part of each tensor, and nothing else."""

    @torch.no_grad()
    def read(run: Sequence[str]) -> None:
        for path in run:
            if box := own_box(path, targets[path]):
                source[path].read(box, local(targets[path]))

    def read_all() -> None:
        # Each thread takes neighbouring tensors, which lie side by side in a file and so are read ahead.
        paths, size = list(targets), len(targets) // threads + 1
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, (paths[start : start + size] for start in range(0, len(paths), size))))

    hosts(is_distributed(targets)).on_all(read_all)
