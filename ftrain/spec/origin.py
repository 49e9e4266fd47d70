"""What a spec's model starts from: its weights, its tokenizer, and its config before the data's classes are known."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ftrain import models
from ftrain.checkpoint.history import newest_checkpoint
from ftrain.checkpoint.manifest import read_manifest
from ftrain.checkpoint.storage import locate
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.redaction import redacted
from ftrain.data.template import with_defaults
from ftrain.data.tokenizers import BYTES, Tokenizer, load_tokenizer
from ftrain.files.named_code import names_code
from ftrain.files.text import read_text
from ftrain.interop.importing import open_weights, read_checkpoint, with_adapter
from ftrain.interop.pretrained import Pretrained, family_of
from ftrain.interop.trust import trust
from ftrain.models import Config, Transformer
from ftrain.models.own import OwnModel
from ftrain.spec.moving import Table, as_moved, stored_spec
from ftrain.spec.schema import Spec

_FREE = ("vocab", "tie", "classes")
"""The settings that may change the shapes of a trained model."""


@dataclass(frozen=True)
class Origin:
    """The starting weights, tokenizer and model config that a spec names, each opened on first use."""

    spec: Spec

    @cached_property
    def pretrained(self) -> Pretrained | None:
        return self._found[0]

    @property
    def has_its_weights(self) -> bool:
        """False if the starting weights are gone, and the run's own newest checkpoint stands in for them."""
        return self._found[1]

    @cached_property
    def _found(self) -> tuple[Pretrained | None, bool]:
        """The opened starting weights, and whether they are the ones that the spec names.

        A run under way no longer needs the weights that it started from, so its checkpoint stands in if they are gone.
        """
        try:
            return self._opened(), True
        except UserError:
            own = newest_checkpoint(locate(self.spec.out)) if self.spec.checkpoint.resume != "never" else None
            run = as_moved(read_manifest(own).run, self.spec.out) if own else {}
            needs_base, began_with = (run.get("base") or {}).get("taken"), run.get("identity", {}).get("model.weights")
            if not own or needs_base or began_with != redacted(self.spec.model.weights):
                raise
            return read_checkpoint(own), False

    def _opened(self) -> Pretrained | None:
        """Opens the starting weights. An adapter in them keeps training if the spec has [lora], and else is merged."""
        weights, lora = self.spec.model.weights, self.spec.lora
        if lora and lora.weights:
            return with_adapter(open_weights(weights), lora.weights) if weights else open_weights(lora.weights)
        if weights is None:
            return None
        found = open_weights(weights, self.spec.model.base, name if names_code(name := self.spec.model.name) else None)
        return found if lora else found.merged()

    def changed_to(self, spec: Spec) -> "Origin":
        """Returns the Origin of another spec with the same [model] and [data], reusing all that is already open."""
        changed = Origin(spec)
        vars(changed).update({name: each for name, each in vars(self).items() if name != "spec"})
        return changed

    @cached_property
    def stored_spec(self) -> Table | None:
        """The stored spec of the run that is being resumed, if any, which keeps the defaults that it began with."""
        return stored_spec(locate(self.spec.out)) if self.spec.checkpoint.resume != "never" else None

    @property
    def named_tokenizer(self) -> str | None:
        """The tokenizer that the spec names, or else the one that comes with the weights, if any."""
        return self.spec.data.tokenizer or (self.pretrained.tokenizer if self.pretrained else None)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.named_tokenizer or BYTES, self.template)

    @cached_property
    def template(self) -> str | None:
        """The chat template that replaces the tokenizer's own, or None if that is used as it is."""
        data = self.spec.data
        template = self.pretrained.template if self.pretrained and not data.tokenizer else None
        if data.template:
            template = data.template if "{" in data.template else read_text(Path(data.template))
        if not data.template_arguments:
            return template
        return with_defaults(
            template or load_tokenizer(self.named_tokenizer or BYTES).template, data.template_arguments
        )

    @cached_property
    def config(self) -> Config:
        """The config of the named model or of the starting weights, with the spec's [model] settings applied."""
        name = self.spec.model.name
        settings = self.spec.model.model_dump(exclude_none=True, exclude={"name", "weights", "base"})
        if names_code(name) or (self.pretrained and isinstance(self.pretrained.config, OwnModel)):
            return self._own(name, settings)
        settings = settings.pop("settings", {}) | settings
        if self.pretrained:
            return self._adjusted(self.pretrained, settings)
        assert name is not None
        config = models.named(name)
        if name not in models.presets() and "vocab" not in settings:
            settings["vocab"] = self.tokenizer.size
        return models.configure(config, **settings)

    def _own(self, name: str | None, settings: dict[str, Any]) -> OwnModel:
        classes = tuple(settings.pop("classes", ())) or None
        settings = {**settings.pop("settings", {}), **settings}
        if self.pretrained and isinstance(own := self.pretrained.config, OwnModel):
            return replace(own, settings=own.settings | settings, classes=classes or own.classes)
        assert name is not None
        trust(name)
        return OwnModel(name=name, settings=settings, vocab=settings.get("vocab", self.tokenizer.size), classes=classes)

    def _adjusted(self, pretrained: Pretrained, settings: dict[str, Any]) -> Transformer:
        name, source, own = self.spec.model.name, self.spec.model.weights, pretrained.config
        assert isinstance(own, Transformer)
        if name and type(models.named(name)) is not type(own):
            raise UserError(f"model.name is {name!r}, but {source} is a {family_of(own)} model. Change the name.")

        def shapes(config: Transformer) -> dict[str, tuple[int, ...]]:
            return {path: param.shape for path, param in tree.flatten(config.build().params).items()}

        def reshapes(key: str) -> bool:
            with suppress(UserError):
                return shapes(models.configure(own, **{key: settings[key]})) != shapes(own)
            return False

        if settings.get("vocab", own.vocab) < own.vocab and pretrained.tensors() is not None:
            raise UserError(
                f"model.vocab is less than the {own.vocab:,} of the weights at {source}. Remove model.vocab."
            )
        if "vocab" not in settings and self.named_tokenizer and own.vocab < (size := self.tokenizer.size):
            # The vocabulary grows only for added tokens. Any other excess suggests the wrong tokenizer.
            settings["vocab"] = size if self.tokenizer.added >= set(range(own.vocab, size)) else own.vocab
            if self.stored_spec:
                settings["vocab"] = self.stored_spec["model"].get("vocab", own.vocab)
        changed = {key: x for key, x in settings.items() if key not in _FREE and x != getattr(own, key, None)}
        if changed and shapes(models.configure(own, **changed)) != shapes(own) and pretrained.tensors() is not None:
            key = next(filter(reshapes, changed), next(iter(changed)))
            raise UserError(
                f"model.{key} is {settings[key]}, but the weights at {source} bring their own. Remove model.{key}."
            )
        return models.configure(own, **settings)
