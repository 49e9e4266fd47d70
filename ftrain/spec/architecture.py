"""The model that a spec trains, with its head and adapters; its starting weights; and its Plan."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property

from ftrain.backends import Backend
from ftrain.checkpoint.loading import require_same_tensors
from ftrain.checkpoint.reading import Tensors
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.costs.search import Choice
from ftrain.interop.peft import our_targets
from ftrain.models import Config, Transformer
from ftrain.models.adapters import ROOT, Lora
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import Plan, make_plan
from ftrain.plan.schedule import Pipeline
from ftrain.plan.sharding import Sharding
from ftrain.spec.origin import Origin


@dataclass(frozen=True)
class Architecture:
    origin: Origin
    classes: tuple[str, ...] | None

    @cached_property
    def config(self) -> Config:
        config, spec = replace(self.origin.config, classes=self.classes), self.origin.spec
        tuned = spec.train.trainable + ["head"] * bool(
            {"head", "lm_head"} & {*((spec.lora and spec.lora.targets) or ())}
        )
        if spec.lora:
            tuned = [glob for glob in tuned if glob != "*"]
        # Tuning a tied head alone would move the embedding too.
        unties = tree.matches("head", tuned) and not tree.matches("embed", tuned) and not config.is_classifier
        return replace(config, tie=False) if unties else config

    @cached_property
    def lora(self) -> Lora | None:
        spec, pretrained = self.origin.spec.lora, self.origin.pretrained
        if spec is None:
            return None
        settings = spec.model_dump(exclude_none=True, exclude={"weights", "targets"})
        if spec.targets:
            is_shipped = isinstance(self.config, Transformer)
            settings["targets"] = our_targets(self.config, spec.targets) if is_shipped else tuple(spec.targets)  # type: ignore[arg-type]
        if not (pretrained and pretrained.adapter):
            return Lora(**settings)
        own, params = pretrained.adapter.lora, self.config.build().params
        lora = replace(own, **settings)
        same = {"rank": lora.rank == own.rank, "alpha": lora.alpha == own.alpha}
        for key, agrees in (same | {"targets": lora.factors(params) == own.factors(params)}).items():
            if not agrees:
                raise UserError(
                    f"lora.{key} differs from the starting adapter's, {asdict(own)[key]}. Remove lora.{key}."
                )
        return lora

    @cached_property
    def model(self) -> Model:
        model, trainable = self.config.build(), self.origin.spec.train.trainable
        model = model if trainable == ["*"] else replace(model, trainable=trainable)
        return self.lora.adapt(model) if self.lora else model

    @cached_property
    def base_weights(self) -> Tensors:
        """Those under any adapter. Empty for a fresh model."""
        return (self.origin.pretrained and self.origin.pretrained.tensors_for(self.config)) or {}

    @cached_property
    def adapter_weights(self) -> Tensors:
        """A starting adapter's factors, and whatever it has in place of the base's tensors."""
        pretrained = self.origin.pretrained
        if not (pretrained and pretrained.adapter):
            return {}
        return replace(pretrained, tensors=pretrained.adapter.tensors).tensors_for(self.config) or {}

    @cached_property
    def weights(self) -> Tensors:
        """The starting weights by path. A new head and new adapters are not among them, and start from the seed."""
        tensors = {**self.base_weights, **self.adapter_weights}
        if tensors:
            params = tree.flatten(self.model.params)
            needed = (path for path in params if path in tensors or not tree.matches(path, ["head*", f"{ROOT}.*"]))
            name = f"model.weights = {self.origin.spec.model.weights}"
            require_same_tensors(name, tensors, {path: params[path].shape for path in needed})
        return tensors

    def plan(self, mesh: Mesh, backend: Backend, choice: Choice | None = None) -> Plan:
        """`choice` takes the place of the spec's own layout."""
        spec, sharding = self.origin.spec, Sharding(**self.origin.spec.sharding.model_dump())
        return make_plan(
            self.model,
            mesh,
            sharding=replace(sharding, zero1=choice.zero1) if choice else sharding,
            pipeline=Pipeline(**spec.pipeline.model_dump()),
            microbatch=choice.microbatch if choice else spec.train.microbatch,
            precision=spec.train.precision,
            remat=choice.remat if choice else spec.train.remat,
            backend=backend,
        )
