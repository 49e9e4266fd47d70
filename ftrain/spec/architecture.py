"""The model that a spec trains, with its head and adapters; its starting weights; and its Plan."""

from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from torch import Tensor

from ftrain.backends import Backend
from ftrain.checkpoint.loading import require_starting
from ftrain.checkpoint.reading import Tensors, fill
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.costs.search import Choice
from ftrain.interop.peft import our_targets
from ftrain.models import Config, Transformer
from ftrain.models.adapters import Lora, usual_targets
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import Plan, make_plan
from ftrain.plan.schedule import Pipeline
from ftrain.plan.sharding import Sharding
from ftrain.spec.objective import with_objective
from ftrain.spec.origin import Origin


@dataclass(frozen=True)
class Architecture:
    """The model that a spec trains, with its starting weights, which are opened only on first use.

    `config` describes the model without its LoRA adapters, and `model` includes them.
    """

    origin: Origin
    config: Config
    lora: Lora | None
    model: Model

    @staticmethod
    def of(origin: Origin, classes: tuple[str, ...] | None, has_pairs: bool = False) -> "Architecture":
        """Builds a spec's model. For a classifier, `classes` names the classes of the data."""
        config, trainable = _config(origin, classes), origin.spec.train.trainable
        lora, model = _lora(origin, config), config.build()
        model = model if trainable == ["*"] else replace(model, trainable=trainable)
        return Architecture(
            origin, config, lora, with_objective(lora.adapt(model) if lora else model, origin.spec, has_pairs)
        )

    @cached_property
    def base_weights(self) -> Tensors:
        """The starting weights of the base model, without any adapter. It is empty for a fresh model."""
        return (self.origin.pretrained and self.origin.pretrained.tensors_for(self.config)) or {}

    @cached_property
    def adapter_weights(self) -> Tensors:
        """The LoRA factors of the starting adapter, and any tensors with which it replaces the base model's."""
        pretrained = self.origin.pretrained
        if not (pretrained and pretrained.adapter):
            return {}
        return replace(pretrained, tensors=pretrained.adapter.tensors).tensors_for(self.config) or {}

    @cached_property
    def weights(self) -> Tensors:
        """The starting weights by path. A new head and new adapters are not among them, and start from the seed."""
        tensors = {**self.base_weights, **self.adapter_weights}
        if tensors:
            shapes = {path: param.shape for path, param in self.model.declared.items()}
            require_starting(f"model.weights = {self.origin.spec.model.weights}", shapes, tensors)
        return tensors

    def fill(self, params: Mapping[str, Tensor]) -> Container[str]:
        """Reads the starting weights into `params`, and returns the paths that it has filled."""
        if self.weights:
            fill({path: x for path, x in params.items() if path in self.weights}, self.weights)
        return self.weights

    def plan(self, mesh: Mesh, backend: Backend, choice: Choice | None = None) -> Plan:
        """Plans the model on a mesh. `choice` takes the place of the spec's own layout."""
        spec, sharding = self.origin.spec, Sharding(**self.origin.spec.sharding.model_dump())
        return make_plan(
            self.model,
            mesh,
            sharding=replace(sharding, zero1=choice.zero1) if choice else sharding,
            pipeline=Pipeline(choice.schedule if choice else spec.pipeline.schedule, spec.pipeline.chunks),
            microbatch=choice.microbatch if choice else spec.train.microbatch,
            precision=spec.train.precision,
            remat=choice.remat if choice else spec.train.remat,
            backend=backend,
            norms=spec.log.norms,
        )


def _config(origin: Origin, classes: tuple[str, ...] | None) -> Config:
    config, spec = replace(origin.config, classes=classes), origin.spec
    tuned = spec.train.trainable + ["head"] * bool({"head", "lm_head"} & {*((spec.lora and spec.lora.targets) or ())})
    if spec.lora:
        tuned = [glob for glob in tuned if glob != "*"]
    # Tuning a tied head alone would move the embedding too.
    unties = tree.matches("head", tuned) and not tree.matches("embed", tuned) and not config.is_classifier
    return replace(config, tie=False) if unties else config


def _lora(origin: Origin, config: Config) -> Lora | None:
    spec, pretrained = origin.spec.lora, origin.pretrained
    if spec is None:
        return None
    settings = spec.model_dump(exclude_none=True, exclude={"weights", "targets"})
    if spec.targets:
        settings["targets"] = our_targets(config, spec.targets) if isinstance(config, Transformer) else (*spec.targets,)
    if not (pretrained and pretrained.adapter):
        return Lora(**{"targets": usual_targets(config), **settings})
    own, params = pretrained.adapter.lora, config.build().params
    lora = replace(own, **settings)
    same = {"rank": lora.rank == own.rank, "alpha": lora.alpha == own.alpha}
    for key, agrees in (same | {"targets": lora.factors(params) == own.factors(params)}).items():
        if not agrees:
            raise UserError(f"lora.{key} differs from the starting adapter's, {asdict(own)[key]}. Remove lora.{key}.")
    return lora
