"""A user's own model, as a config: the name of its code, and its settings."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ftrain.core.model import Model
from ftrain.files.named_code import call_with
from ftrain.models.transformer import Config


@dataclass(frozen=True, kw_only=True)
class OwnModel(Config):
    """The config of a user's own model: the name of the function that builds it, and that function's arguments.

    `vocab` and `classes` are passed to the function only if it has parameters of those names.
    """

    name: str
    settings: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(model: Model) -> "OwnModel":
        """Wraps a model that is already built."""
        vars(config := OwnModel(name=""))["_model"] = model
        return config

    def build(self) -> Model:
        return self._model

    @cached_property
    def _model(self) -> Model:
        offered = {"vocab": self.vocab, **({"classes": self.classes} if self.classes else {})}
        return call_with(self.name, "model", self.settings, offered, Model)
