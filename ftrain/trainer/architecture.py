"""The spec's [model], with its weights and tokenizer; and the Plan that the spec's layout makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ftrain import models
from ftrain.checkpoint.importing import open_weights
from ftrain.checkpoint.loading import require_same_tensors
from ftrain.checkpoint.pretrained import Pretrained, family_of
from ftrain.checkpoint.reading import Stored
from ftrain.compiler.mesh import Mesh
from ftrain.compiler.plan import Plan, make_plan
from ftrain.compiler.rules import Sharding
from ftrain.compiler.schedule import Pipeline
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from ftrain.models import Decoder
from ftrain.nn import RopeScaling
from ftrain.trainer.spec import Spec

_FIXED_BY_WEIGHTS = (
    "layers",
    "width",
    "heads",
    "kv_heads",
    "head_dim",
    "ffn",
    "vocab",
    "context",
    "qkv_bias",
    "qk_norm",
)


@dataclass(frozen=True)
class Architecture:
    spec: Spec

    @cached_property
    def pretrained(self) -> Pretrained | None:
        return open_weights(self.spec.model.weights) if self.spec.model.weights else None

    @property
    def tokenizer_name(self) -> str:
        return self.spec.data.tokenizer or (self.pretrained and self.pretrained.tokenizer) or BYTES

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name)

    @cached_property
    def config(self) -> Decoder:
        name = self.spec.model.name
        settings = self.spec.model.model_dump(exclude_none=True, exclude={"name", "weights"})
        if "rope_scaling" in settings:
            settings["rope_scaling"] = RopeScaling(**settings["rope_scaling"])
        if self.pretrained:
            return self._adjusted(self.pretrained.config, settings)
        assert name is not None
        config = models.named(name)
        if name not in models.PRESETS and "vocab" not in settings:
            settings["vocab"] = self.tokenizer.size
        return models.configure(config, **settings)

    def weights(self) -> Mapping[str, Stored] | None:
        """The starting weights by path; None for random ones."""
        if self.pretrained is None or (tensors := self.pretrained.tensors()) is None:
            return None
        if not self.config.tie:
            tensors = {"head": tensors["embed"], **tensors}
        shapes = {path: param.shape for path, param in tree.flatten(self.config.build().params).items()}
        require_same_tensors(f"model.weights = {self.spec.model.weights}", tensors, shapes)
        return tensors

    def plan(self, mesh: Mesh, device: str) -> Plan:
        spec = self.spec
        return make_plan(
            replace(self.config.build(), trainable=spec.train.trainable),
            mesh,
            sharding=Sharding(**spec.sharding.model_dump()),
            pipeline=Pipeline(**spec.pipeline.model_dump()),
            microbatch=spec.train.microbatch,
            precision=spec.train.precision,
            remat=spec.train.remat,
            device=device,
        )

    def _adjusted(self, own: Decoder, settings: dict[str, Any]) -> Decoder:
        name, source = self.spec.model.name, self.spec.model.weights
        if name and type(models.named(name)) is not type(own):
            raise UserError(f"model.name is {name!r}, but {source} is a {family_of(own)} model. Change the name.")
        assert self.pretrained is not None
        for key in (key for key in _FIXED_BY_WEIGHTS if key in settings and hasattr(own, key)):
            changed = tree.flatten(replace(own, **{key: settings[key]}).build().params)
            shapes = [
                {path: p.shape for path, p in each.items()} for each in (changed, tree.flatten(own.build().params))
            ]
            if shapes[0] != shapes[1] and self.pretrained.tensors() is not None:
                raise UserError(
                    f"model.{key} is {settings[key]}, but the weights at {source} bring their own. Remove model.{key}."
                )
        return models.configure(own, **settings)
