"""The shipped models. Their batches are {"tokens": [batch, seq], "targets": [batch, seq]}."""

from dataclasses import fields, replace
from typing import Any

from ftrain.core.errors import unknown
from ftrain.core.model import Model
from ftrain.models.adapters import lora
from ftrain.models.bert import Bert
from ftrain.models.gpt2 import Gpt2
from ftrain.models.llama import Llama
from ftrain.models.presets import FAMILIES, PRESETS
from ftrain.models.regression import mlp
from ftrain.models.transformer import Config, Transformer

__all__ = [
    "FAMILIES",
    "PRESETS",
    "Bert",
    "Config",
    "Gpt2",
    "Llama",
    "Transformer",
    "bert",
    "configure",
    "gpt2",
    "llama",
    "lora",
    "mlp",
    "named",
    "preset",
]


def named(name: str) -> Transformer:
    """The config of a preset, or else a family's defaults."""
    if name not in PRESETS and name not in FAMILIES:
        raise unknown("model", name, {*PRESETS, *FAMILIES})
    return PRESETS.get(name) or FAMILIES[name]()


def configure(config: Transformer, **settings: Any) -> Transformer:
    known = [field.name for field in fields(config)]
    for name in settings.keys() - known:
        raise unknown(f"{type(config).__name__} setting", name, known)
    settings = {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()}
    return replace(config, **settings)


def preset(name: str, **settings: Any) -> Model:
    """A model by name, with any settings changed: `preset("llama2-7b", layers=2)`."""
    return configure(named(name), **settings).build()


def llama(**settings: Any) -> Model:
    """`llama(layers=4, width=256, heads=4, ffn=704, vocab=256)`; `Llama` has all the settings."""
    return preset("llama", **settings)


def bert(**settings: Any) -> Model:
    """BERT base as a classifier. The targets hold each text's class at its first token, and -100 elsewhere."""
    return preset("bert-base", **settings)


def gpt2(**settings: Any) -> Model:
    """GPT-2 124M, with any of `Gpt2`'s settings changed."""
    return preset("gpt2", **settings)
