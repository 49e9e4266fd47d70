"""The shipped models. Their batches are {"tokens": [batch, seq], "targets": [batch, seq]}."""

from dataclasses import fields, replace
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from ftrain.core.errors import UserError, unknown
from ftrain.core.model import Model
from ftrain.models.adapters import lora as lora
from ftrain.models.bert import Bert as Bert
from ftrain.models.deepseek import DeepSeek as DeepSeek
from ftrain.models.gemma import Gemma as Gemma
from ftrain.models.gpt2 import Gpt2 as Gpt2
from ftrain.models.llama import Llama as Llama
from ftrain.models.pairs import on_pairs as on_pairs
from ftrain.models.regression import mlp as mlp
from ftrain.models.transformer import FAMILIES as FAMILIES
from ftrain.models.transformer import Config as Config
from ftrain.models.transformer import LayerNumbers
from ftrain.models.transformer import Transformer as Transformer
from ftrain.nn import RopeScaling


def presets() -> dict[str, Transformer]:
    """Returns a dict from the name of each published size, such as "llama2-7b", to its config."""
    return {name: family(**settings) for family in FAMILIES.values() for name, settings in family.presets.items()}


def named(name: str) -> Transformer:
    """Looks up a config by its name, and raises if the name is unknown.

    Args:
        name: A preset, such as "llama2-7b", or a family, such as "llama".

    Returns:
        The preset's config, or else the family's defaults.
    """
    if name not in (known := {name: family() for name, family in FAMILIES.items()} | presets()):
        raise unknown("model", name, known)
    return known[name]


def configure(config: Transformer, **settings: Any) -> Transformer:
    """Changes a config's settings, and raises for one that its family lacks.

    Args:
        config: A `Llama`, a `Gpt2` or another `Transformer`.
        **settings: New values for its fields. Lists become tuples, and a dict a `RopeScaling`.

    Returns:
        A new config of the same family.
    """
    known = [field.name for field in fields(config)]
    for name in settings.keys() - known:
        raise unknown(f"{type(config).__name__} setting", name, known)
    kinds = get_type_hints(type(config), include_extras=True)
    settings = {name: _typed(name, x, kinds[name]) for name, x in settings.items()}
    if isinstance(scaling := settings.get("rope_scaling"), dict):
        settings["rope_scaling"] = RopeScaling(**scaling)
    layers = settings.get("layers", config.layers)
    for name in (name for name in known if kinds[name] == LayerNumbers):
        if any(layer >= layers for layer in settings.get(name, ())):
            raise UserError(f"{name} is {list(settings[name])}, but the layers are numbered from 0 to {layers - 1}.")
        settings.setdefault(name, tuple(layer for layer in getattr(config, name) if layer < layers))
    return replace(config, **settings)


def _typed(name: str, value: object, kind: Any) -> Any:
    """Returns a setting as its field's type has it, which is how a checkpoint will be read."""
    if not isinstance(value, str | int | float):
        return tuple(value) if isinstance(value, list) else value
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UserError(f"The model's {name} is {value!r:.200}. {error.errors()[0]['msg']}.") from None


def preset(name: str, **settings: Any) -> Model:
    """Builds a shipped model. It allocates nothing, so any size is instant.

    Args:
        name: A preset, such as "llama2-7b", or a family, such as "llama".
        **settings: The family's settings, as in a spec's [model] and [model.settings], which override the preset's.

    Returns:
        A model for batches of `tokens` and `targets`, both [batch, seq], and optionally `documents`.

    Example:
        >>> ft.models.preset("llama2-7b", layers=2).params["blocks"][1]["mlp"]["up"].shape
        (11008, 4096)
    """
    return configure(named(name), **settings).build()


def llama(**settings: Any) -> Model:
    """Builds a Llama, as `preset("llama", **settings)` does. By default it has 4 layers of width 256.

    Args:
        **settings: Any fields of `Llama`.

    Returns:
        A model for batches of `tokens` and `targets`, both [batch, seq], and optionally `documents`.
    """
    return preset("llama", **settings)


def bert(**settings: Any) -> Model:
    """Builds BERT base as a classifier, as `preset("bert-base", **settings)` does.

    Args:
        **settings: Any fields of `Bert`, such as `classes`.

    Returns:
        A model for batches of `tokens` and `targets`, both [batch, seq], and optionally `documents` and `types`. The
            targets hold each text's class at its first token, and -100 elsewhere.
    """
    return preset("bert-base", **settings)


def gpt2(**settings: Any) -> Model:
    """Builds GPT-2 124M, as `preset("gpt2", **settings)` does.

    Args:
        **settings: Any fields of `Gpt2`.

    Returns:
        A model for batches of `tokens` and `targets`, both [batch, seq], and optionally `documents`.
    """
    return preset("gpt2", **settings)
