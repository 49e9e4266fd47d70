"""Reads our checkpoints, checking every byte that is read against the manifest."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cache, partial
from math import prod

import torch
from torch import Tensor
from upath import UPath

from ftrain.backends import backend_for
from ftrain.checkpoint.manifest import Damaged, Manifest, Shard, checksum
from ftrain.checkpoint.reading import Stored, fill
from ftrain.checkpoint.storage import open_exactly
from ftrain.checkpoint.tensor_files import DTYPES, raw
from ftrain.core import tree
from ftrain.core.box import Box
from ftrain.core.errors import UserError
from ftrain.core.model import ADAPTERS
from ftrain.core.state import State

# Enough to keep a disk busy while checksums are taken.
_THREADS = 4


def state_tensors(state: State) -> dict[str, Tensor]:
    """Returns all of a state's tensors, by their paths in a checkpoint."""
    return tree.flatten({"params": state.params, "opt": state.opt, "metrics": state.metrics})


def load_into(folder: UPath, manifest: Manifest, state: State, frozen: Mapping[str, Stored]) -> State:
    """Overwrites the tensors of `state`, on any mesh, and returns the state that the checkpoint holds.

    `frozen` has the parameters that the checkpoint leaves out.
    """
    device = tree.leaves(state.params)[0].device
    metrics = {
        path.removeprefix("metrics."): torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device=device)
        for path, entry in manifest.tensors.items()
        if path.startswith("metrics.")
    }
    state = replace(state, step=manifest.step, seed=manifest.seed, metrics=metrics)
    targets, source = state_tensors(state), stored_tensors(folder, manifest)
    source = {f"params.{path}": each for path, each in frozen.items()} | source
    require_same_tensors(f"The checkpoint {folder}", source, {path: x.shape for path, x in targets.items()})
    fill(targets, source, _THREADS)
    return state


def require_same_tensors(name: str, source: Mapping[str, Stored], wanted: Mapping[str, tuple[int, ...]]) -> None:
    """Raises unless `source` has exactly the paths and shapes in `wanted`. The error calls it `name`."""
    for path in dict.fromkeys([*wanted, *source]):
        found, needed = source[path].shape if path in source else None, wanted.get(path)
        if found != needed:
            has, needs = ("nothing" if shape is None else f"shape {list(shape)}" for shape in (found, needed))
            raise UserError(
                f"{name} has {has} at {path}, where this run has {needs}. "
                "Use the model and the optimizer that it was made with."
            )


def stored_tensors(folder: UPath, manifest: Manifest) -> dict[str, Stored]:
    """Returns a checkpoint's tensors, which are read on demand and verified against their checksums."""

    @cache
    def checked(name: str) -> UPath:
        path, expected = folder / name, manifest.files[name]
        try:
            size = path.stat().st_size
        except FileNotFoundError as error:
            raise Damaged(folder, f"{name} is missing") from error
        if size != expected.size:
            raise Damaged(folder, f"{name} has {size:,} bytes, not {expected.size:,}")
        with open_exactly(path) as file:
            if checksum(file.read(expected.header_size)) != expected.header_checksum:
                raise Damaged(folder, f"the header of {name} does not match its checksum")
        return path

    def read(shard: Shard, dtype: torch.dtype, box: Box, out: Tensor) -> None:
        bands = Box.whole(shard.sizes).bands(shard.band)
        with open_exactly(checked(shard.file)) as file:
            for band, expected in zip(bands, shard.checksums, strict=True):
                wanted = band.overlap(box)
                if not wanted.numel:
                    continue
                target = out[wanted.within(box).slices]
                fits = backend_for(out.device.type).is_host and target.is_contiguous() and target.dtype == dtype
                direct = fits and wanted == band
                buffer = target if direct else torch.empty(band.sizes, dtype=dtype)
                file.seek(shard.start + sum(band.offsets) * prod(shard.sizes[1:]) * dtype.itemsize)
                file.readinto(raw(buffer))  # type: ignore[attr-defined]
                if checksum(raw(buffer)) != expected:
                    raise Damaged(folder, f"{shard.file} does not match its checksum")
                if not direct:
                    target.copy_(buffer[wanted.within(band).slices])

    return {
        path: Stored(entry.shape, [(shard.box, partial(read, shard, DTYPES[entry.dtype])) for shard in entry.shards])
        for path, entry in manifest.tensors.items()
    }


def require_starting(name: str, shapes: Mapping[str, tuple[int, ...]], source: Mapping[str, Stored]) -> None:
    """Raises unless `source` holds starting weights for these shapes. Only a head and adapters may be missing."""
    needed = (path for path in shapes if path in source or not tree.matches(path, ["head*", f"{ADAPTERS}.*"]))
    require_same_tensors(name, source, {path: shapes[path] for path in needed})


def fill_starting(name: str, params: Mapping[str, Tensor], source: Mapping[str, Stored]) -> Container[str]:
    """Reads starting weights into `params`, and returns the paths that it has filled."""
    require_starting(name, {path: x.shape for path, x in params.items()}, source)
    fill({path: params[path] for path in source}, source)
    return source
