"""Weights from anywhere, in one form."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from ftrain.checkpoint.reading import Stored
from ftrain.models import FAMILIES, Decoder


@dataclass(frozen=True)
class Pretrained:
    config: Decoder
    tensors: Callable[[], Mapping[str, Stored] | None]
    """By our paths; None for a config alone. It may download, which the config did not need."""
    tokenizer: str | None = None
    hints: Mapping[str, Any] = field(default_factory=dict)
    """Keys of a Hugging Face config that change no output, and that an export should carry on."""


def family_of(config: Decoder) -> str:
    return next(name for name, family in FAMILIES.items() if isinstance(config, family))


def describe(config: Decoder) -> dict[str, Any]:
    return {"family": family_of(config), **asdict(config)}


def config_from(description: Mapping[str, Any]) -> Decoder:
    return TypeAdapter(FAMILIES[description["family"]]).validate_python(description)
