"""`ft.save` and `ft.load`."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftrain.checkpoint.excerpts import own_excerpt
from ftrain.checkpoint.history import newest_checkpoint
from ftrain.checkpoint.loading import load_into, state_tensors
from ftrain.checkpoint.reading import is_distributed
from ftrain.checkpoint.saving import Saver
from ftrain.checkpoint.storage import Location, locate
from ftrain.compiler.tensor_parallel import as_dtensor
from ftrain.core import tree
from ftrain.core.state import State
from ftrain.interop.importing import frozen_tensors
from ftrain.runtime.hosts import hosts


def save(state: State, folder: Location) -> None:
    """Writes a checkpoint; one already in `folder` stays whole until the new one is. All ranks call it."""
    Saver(hosts(is_distributed(state_tensors(state)))).save(state, locate(folder))


def load(folder: Location, *, like: State) -> State:
    """A checkpoint, or a run's newest, laid out as `like` is, whatever mesh saved it. `like` stays valid."""
    path = newest_checkpoint(locate(folder)) or locate(folder)
    blank = replace(like, params=tree.map(_blank, like.params), opt=tree.map(_blank, like.opt))
    manifest = own_excerpt(path, state_tensors(blank))
    return load_into(path, manifest, blank, frozen_tensors(path, manifest))


def _blank(x: Tensor) -> Tensor:
    if isinstance(x, DTensor):
        return as_dtensor(torch.empty_like(x.to_local()), x.device_mesh, x.placements, x.shape)
    return torch.empty_like(x)
