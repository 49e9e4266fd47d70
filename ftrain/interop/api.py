"""The library's functions for saving and loading: `ft.save`, `ft.load`, `ft.pretrained` and `ft.export`."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftrain.checkpoint.excerpts import own_excerpt
from ftrain.checkpoint.history import newest_checkpoint
from ftrain.checkpoint.loading import fill_starting, load_into, state_tensors
from ftrain.checkpoint.reading import Stored, is_distributed
from ftrain.checkpoint.saving import Saver
from ftrain.checkpoint.storage import Location, locate
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.placements import as_dtensor
from ftrain.core.state import State
from ftrain.data.tokenizers import Tokenizer, load_tokenizer
from ftrain.generation.prompting import stated_ends
from ftrain.interop.exporting import write_weights
from ftrain.interop.importing import frozen_tensors, open_weights
from ftrain.interop.pretrained import Adapter, Pretrained
from ftrain.models import Transformer
from ftrain.models.adapters import Adapted
from ftrain.models.own import OwnModel
from ftrain.runtime.hosts import hosts
from ftrain.runtime.parameters import whole
from ftrain.runtime.step import Step


@dataclass(frozen=True)
class TrainedModel:
    """A trained model's architecture, tokenizer and weights, as `ft.pretrained` returns them."""

    weights: Pretrained

    @cached_property
    def model(self) -> Model:
        """The model's architecture, with the end tokens at which generation stops."""
        return replace(self.weights.config.build(), stop=stated_ends(self.weights.hints))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which has `encode(text)` and `decode(ids)`."""
        if self.weights.tokenizer is None:
            raise UserError(f"The weights at {self.weights.source} bring no tokenizer. Load one with your own tools.")
        return load_tokenizer(self.weights.tokenizer, self.weights.template)

    def fill(self, params: Mapping[str, Tensor]) -> Container[str]:
        """Reads this rank's part of each weight into `params`, and returns the paths that it has filled."""
        if (tensors := self.weights.tensors()) is None:
            raise UserError(f"{self.weights.source} has a config and no weights. Leave out `weights`, for fresh ones.")
        return fill_starting(f"The model at {self.weights.source or 'ft.pretrained'}", params, tensors)


def save(state: State, folder: Location) -> None:
    """Writes a checkpoint, in which each rank stores its own shards. All ranks call it.

    Args:
        state: What to save.
        folder: A path or a URL. A checkpoint that is already there stays whole until the new one is.
    """
    Saver(hosts(is_distributed(state_tensors(state)))).save(state, locate(folder))


def load(folder: Location, *, like: State) -> State:
    """Reads a checkpoint that any mesh has saved. All ranks call it.

    Args:
        folder: A checkpoint, or a run's folder for its newest.
        like: A state of the same model and optimizer, which shows the layout and stays valid. If it has no
            optimizer, the checkpoint's is passed over.

    Returns:
        The saved state, laid out as `like` is.
    """
    path = newest_checkpoint(locate(folder)) or locate(folder)
    blank = replace(like, params=tree.map(_blank, like.params), opt=tree.map(_blank, like.opt))
    manifest = own_excerpt(path, state_tensors(blank))
    if not like.opt:
        manifest = replace(manifest, tensors={p: x for p, x in manifest.tensors.items() if not p.startswith("opt.")})
    return load_into(path, manifest, blank, frozen_tensors(path, manifest))


def pretrained(source: str | Path) -> TrainedModel:
    """Opens a trained model. Its weights are read only by `init(weights=...)`, where each rank takes its own part.

    Args:
        source: Anything that a spec's `model.weights` can name: a hub name, a Hugging Face folder, a run, a PEFT
            adapter (which is merged in), or Meta's or llm.c's files.

    Returns:
        An object with the `.model` and its `.tokenizer`.
    """
    return TrainedModel(open_weights(str(source)).merged())


def export(
    step: Step,
    state: State,
    folder: str | Path,
    *,
    like: TrainedModel | None = None,
    format: str = "hf",
    dtype: str | None = None,
) -> None:
    """Writes a state's weights for other tools, one tensor at a time. All ranks call it, and the first one writes.

    Args:
        step: The step that the state belongs to.
        state: Is not changed.
        folder: A new or empty folder.
        like: What `ft.pretrained` gave. It brings the tokenizer, the config's other keys, and an adapter's base.
        format: "hf", with any adapter merged in; "peft", for the adapter alone; or "llmc". A model of your own is
            written as plain safetensors under its own paths.
        dtype: "fp32", "bf16" or "fp16". By default it is one that loses nothing.
    """
    model, params, ranks = step.plan.model, tree.flatten(state.params), step.world.hosts

    def fetch(path: str) -> Tensor:
        return whole(params[ranks.broadcast(path)]).cpu()

    tensors = {path: Stored.of(x.shape, partial(fetch, path)) for path, x in params.items()}
    config = model.config if isinstance(model.config, Transformer) else OwnModel.of(getattr(model, "base", model))
    weights = replace(like.weights if like else Pretrained(config, dict), config=config, tensors=lambda: tensors)
    if isinstance(model, Adapted):
        own = {path: tensors.pop(path) for path, each in step.plan.tensors.items() if not each.is_frozen}
        weights = replace(weights, adapter=Adapter(None, model.lora, lambda: own))

    def write() -> None:
        try:
            write_weights(weights, Path(folder), format, dtype, {path: x.dtype for path, x in params.items()})
        finally:
            ranks.broadcast("")

    while ranks.rank and (path := ranks.broadcast("")):
        whole(params[path])
    ranks.on_first(write)


def _blank(x: Tensor) -> Tensor:
    if isinstance(x, DTensor):
        return as_dtensor(torch.empty_like(x.to_local()), x.device_mesh, x.placements, x.shape)
    return torch.empty_like(x)
