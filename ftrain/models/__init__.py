"""The shipped models. Their batches are {"tokens": [batch, seq], "targets": [batch, seq]}."""

from dataclasses import fields, replace
from typing import Any

from ftrain.core.errors import unknown
from ftrain.core.model import Model
from ftrain.models.decoder import Decoder
from ftrain.models.gpt2 import Gpt2
from ftrain.models.llama import Llama
from ftrain.models.presets import FAMILIES, PRESETS

__all__ = ["FAMILIES", "PRESETS", "Decoder", "Gpt2", "Llama", "configure", "gpt2", "llama", "named", "preset"]


def named(name: str) -> Decoder:
    """The config of a preset, or else a family's defaults."""
    if name not in PRESETS and name not in FAMILIES:
        raise unknown("model", name, {*PRESETS, *FAMILIES})
    return PRESETS.get(name) or FAMILIES[name]()


def configure(config: Decoder, **settings: Any) -> Decoder:
    known = [field.name for field in fields(config)]
    for name in settings.keys() - known:
        raise unknown(f"{type(config).__name__} setting", name, known)
    return replace(config, **settings)


def preset(name: str, **settings: Any) -> Model:
    """A model by name, with any settings changed: `preset("llama2-7b", layers=2)`."""
    return configure(named(name), **settings).build()


def llama(**settings: Any) -> Model:
    """`llama(layers=4, width=256, heads=4, ffn=704, vocab=256)`; `Llama` has all the settings."""
    return preset("llama", **settings)


def gpt2(**settings: Any) -> Model:
    """GPT-2 124M, with any of `Gpt2`'s settings changed."""
    return preset("gpt2", **settings)
