"""Frozen weights, which a run's checkpoints leave out. They record where those are instead."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import xxhash

from ftrain.checkpoint.reading import Tensors
from ftrain.checkpoint.tensor_files import raw
from ftrain.core.box import Box


@dataclass(frozen=True)
class Base:
    source: str | None
    taken: list[str]
    """The paths whose values are those at `source`."""
    checksum: str
    folder: str
    kept: list[str]
    """The paths that have no lasting source, and so are written once, into `folder` of the run."""


def checksum_of(tensors: Tensors, paths: Iterable[str]) -> str:
    """Of the values in fp32, so that it survives another file layout. One tensor is held at a time."""
    digest = xxhash.xxh3_128()
    for path in paths:
        digest.update(raw(tensors[path].whole()) if path in tensors else b"absent")
    return digest.hexdigest()


def sample_of(tensors: Tensors) -> str:
    """A quick checksum: of each tensor's shape and first row."""
    digest = xxhash.xxh3_128()
    for path, each in sorted(tensors.items()):
        row = Box((0,) * len(each.shape), (1, *each.shape[1:]) if len(each.shape) > 1 else each.shape)
        digest.update(f"{path} {each.shape}".encode())
        digest.update(raw(each.read(row, torch.empty(row.sizes))))
    return digest.hexdigest()
