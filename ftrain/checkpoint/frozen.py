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
    """A checkpoint's record of where its frozen weights are."""

    source: str | None
    taken: list[str]
    """The paths of the weights that are read from `source`."""
    checksum: str
    folder: str
    kept: list[str]
    """The paths of the weights that have no lasting source, and so are written once, into the run's `folder`."""


def checksum_of(tensors: Tensors, paths: Iterable[str]) -> str:
    """Returns a checksum of the tensors at `paths`, holding one in memory at a time.

    It hashes the values in fp32, so that it does not depend on how the files store them.
    """
    digest = xxhash.xxh3_128()
    for path in paths:
        digest.update(raw(tensors[path].whole()) if path in tensors else b"absent")
    return digest.hexdigest()


def sample_of(tensors: Tensors) -> str:
    """Returns a quick checksum that covers only each tensor's path, shape and first row."""
    digest = xxhash.xxh3_128()
    for path, each in sorted(tensors.items()):
        row = Box((0,) * len(each.shape), (1, *each.shape[1:]) if len(each.shape) > 1 else each.shape)
        digest.update(f"{path} {each.shape}".encode())
        digest.update(raw(each.read(row, torch.empty(row.sizes))))
    return digest.hexdigest()
