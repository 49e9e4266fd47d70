"""The common representation of weights from any source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from ftrain.checkpoint.reading import Stored, Tensors
from ftrain.core.box import Box
from ftrain.core.model import ADAPTERS
from ftrain.models import FAMILIES, Config
from ftrain.models.adapters import Factors, Lora
from ftrain.models.own import OwnModel

_KINDS: dict[str, type[Config]] = {**FAMILIES, "own": OwnModel}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter: where it came from, its settings and its tensors."""

    source: str | None
    lora: Lora
    tensors: Callable[[], Tensors]
    """A function that returns the LoRA factors, and any other tensors that were trained with them."""


@dataclass(frozen=True)
class Pretrained:
    """A model's config and weights, which are read on demand, with any tokenizer and adapter."""

    config: Config
    tensors: Callable[[], Tensors | None]
    """A function that returns the weights by our paths, or None if there is only a config. It may download them."""
    tokenizer: str | None = None
    hints: Mapping[str, Any] = field(default_factory=dict)
    """The keys of a Hugging Face config that change no output, and that an export should preserve."""
    source: str | None = None
    """The name under which `tensors` can be found again, or None for a checkpoint, which may be deleted."""
    adapter: Adapter | None = None
    chat: bool | None = None
    """Whether the model was last trained on conversations, or None if that is unknown."""
    template: str | None = None
    """The chat template that a run had in place of its tokenizer's."""
    notes: Sequence[str] = ()

    def merged(self) -> "Pretrained":
        """Returns these weights with the adapter merged in, one tensor at a time as they are read."""
        if (adapter := self.adapter) is None:
            return self

        def tensors() -> Tensors:
            found = {**(self.tensors() or {}), **adapter.tensors()}

            def merge(path: str, factors: Factors, box: Box, out: Tensor) -> None:
                # Of a stack, it reads only the experts that are asked for.
                param, parts = model.declared[path], [found[each] for each in (path, *factors)]
                boxes = [Box.whole(each.shape) for each in parts]
                boxes = [b.narrow(0, box.offsets[0], box.sizes[0]) if param.holds_experts else b for b in boxes]
                weight, a, b = (each.read(own, torch.empty(own.sizes)) for each, own in zip(parts, boxes, strict=True))
                out.copy_(adapter.lora.merged(weight, a, b, param.sides)[box.within(boxes[0]).slices])

            targets = adapter.lora.factors((model := self.config.build()).params)
            merged = {
                path: Stored(found[path].shape, [(Box.whole(found[path].shape), partial(merge, path, each))])
                for path, each in targets.items()
            }
            return {path: each for path, each in (found | merged).items() if not path.startswith(f"{ADAPTERS}.")}

        return replace(self, tensors=tensors, source=adapter.source, adapter=None)

    def tensors_for(self, config: Config) -> Tensors | None:
        """Returns the weights fitted to `config`, which may have another vocabulary, an untied head or new classes."""
        if (tensors := self.tensors()) is None:
            return None
        if config.classes != self.config.classes:
            tensors = {
                path: each for path, each in tensors.items() if path not in ("head", "head.out", "head.out_bias")
            }
        if config.vocab != self.config.vocab:
            by_token = ("embed",) if config.is_classifier else ("embed", "head")
            tensors = {path: _resized(x, config.vocab) if path in by_token else x for path, x in tensors.items()}
        if config.is_classifier or "embed" not in tensors:
            return tensors
        return {"head": tensors["embed"], **tensors} if self.config.tie and not config.tie else tensors


def _resized(rows: Stored, count: int) -> Stored:
    """Returns an embedding or head resized to `count` tokens.

    A new token's row is the mean of the others, which leaves their probabilities nearly unchanged.
    """
    bands = list(Box.whole(rows.shape).bands(1 << 22))
    total = cache(lambda: torch.stack([rows.read(band, torch.empty(band.sizes)).sum(0) for band in bands]).sum(0))

    def read_new(box: Box, out: Tensor) -> None:
        out.copy_((total() / rows.shape[0])[box.slices[1]])

    new = Box((rows.shape[0], 0), (max(0, count - rows.shape[0]), rows.shape[1]))
    return Stored((count, rows.shape[1]), [*rows.parts, (new, read_new)])


def family_of(config: Config) -> str:
    return next(name for name, family in _KINDS.items() if type(config) is family)


def describe(config: Config) -> dict[str, Any]:
    """Returns a config as a plain dict that names its family, which `config_from` reads back."""
    return {"family": family_of(config), **asdict(config)}


def config_from(description: Mapping[str, Any]) -> Config:
    return TypeAdapter(_KINDS[description["family"]]).validate_python(description)


def lora_from(description: Mapping[str, Any] | None) -> Lora | None:
    return TypeAdapter(Lora).validate_python(description) if description else None
