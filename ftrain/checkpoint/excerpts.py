"""A manifest grows with the number of ranks that saved it, so one rank reads it, and each gets its own excerpt."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from torch import Tensor
from upath import UPath

from ftrain.checkpoint.manifest import Manifest, read_manifest
from ftrain.checkpoint.reading import is_distributed, own_box
from ftrain.core.box import Box
from ftrain.runtime.hosts import hosts

Wanted = Mapping[str, Box | None]
"""The part of each tensor that a rank will read. A metric that is not named is read whole, any other not at all."""


def own_excerpt(folder: UPath, targets: Mapping[str, Tensor]) -> Manifest:
    """Returns the manifest with every tensor, but only the shards that overlap this rank's part of `targets`."""
    if not is_distributed(targets):
        return read_manifest(folder)
    index = cache(lambda: Index(read_manifest(folder)))
    # Rank 0 reads first, so that a damaged manifest raises before any rank leaves a request in torch's store.
    hosts().on_first(lambda: index() and None)
    return hosts().ask_first({path: own_box(path, x) for path, x in targets.items()}, lambda box: index().excerpt(box))


class Index:
    """An index of a manifest's shards, for finding those that a rank needs.

    Most tensors are sharded as many others are, so each distinct sharding is searched only once for each rank.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        numbers: dict[object, int] = {}
        self._cut_of = {
            path: numbers.setdefault(tuple((shard.offsets, shard.sizes) for shard in entry.shards), len(numbers))
            for path, entry in manifest.tensors.items()
        }
        self._cuts = [np.array(cut, np.int64) for cut in numbers]

    def excerpt(self, wanted: Wanted) -> Manifest:
        """Returns the manifest with only the shards that overlap `wanted`, and only their files."""

        @cache
        def overlapping(cut: int, box: Box) -> list[int]:
            starts, sizes, corner = self._cuts[cut][:, 0], self._cuts[cut][:, 1], np.array(box.offsets, np.int64)
            return np.flatnonzero(((starts < corner + box.sizes) & (corner < starts + sizes)).all(1)).tolist()

        tensors = {}
        for path, entry in self.manifest.tensors.items():
            box = wanted.get(path, Box.whole(entry.shape) if path.startswith("metrics.") else None)
            fits = box is not None and entry.shards and len(box.sizes) == len(entry.shape)
            numbers = overlapping(self._cut_of[path], box) if fits else []
            tensors[path] = replace(entry, shards=[entry.shards[number] for number in numbers])
        names = {shard.file for entry in tensors.values() for shard in entry.shards}
        return replace(self.manifest, files={name: self.manifest.files[name] for name in names}, tensors=tensors)
