"""The interface by which a model family describes its Hugging Face format: its config's keys and tensors' names."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ftrain.core.errors import UserError
from ftrain.interop.accounting import unsupported
from ftrain.models import Transformer

Json = Mapping[str, Any]
HEAD, CLASSIFIER = "lm_head.weight", "ForSequenceClassification"
SIZE_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
}
HARMLESS: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
}
FORMS: list["Form"] = []


class Form(ABC):
    """The mapping between one model family and its Hugging Face format. A subclass registers itself in `FORMS`."""

    family: ClassVar[type[Transformer]]
    defaults: ClassVar[Mapping[str, Json]]
    """For each `model_type` that it reads, the settings that transformers assumes where a config is silent."""
    keys: ClassVar[Mapping[str, str]]
    """Our settings that map directly to keys of config.json, each with its name there."""
    other_keys: ClassVar[Sequence[str]] = ()
    """Globs of the keys that `read` interprets by itself."""
    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = HARMLESS
    """The keys that change the outputs, each with the values for which they match ours. Any other is refused."""
    blocks: ClassVar[str]
    """The prefix of the layers' names, which the layer's number follows."""
    block: ClassVar[Mapping[str, str]]
    """For each Hugging Face tensor of a layer, the space-separated paths of our tensors that are stacked in it.

    In the name of an expert's tensor, "{}" stands for its number.
    """

    def __init_subclass__(cls) -> None:
        if any(each.family is cls.family for each in FORMS):
            raise TypeError(f"{cls.family.__name__} has a Form already. Extend that one, or subclass the family.")
        FORMS.append(cls())

    @abstractmethod
    def read(self, settings: dict[str, Any], config: Json, source: str) -> Transformer:
        """Returns our config for a config.json. `settings` holds the values that `keys` and `defaults` give."""

    @abstractmethod
    def write(self, c: Any, hints: Json) -> dict[str, Any]:
        """Returns the keys of a config.json that add to or override `keys`. `hints` describe the model's source."""

    @abstractmethod
    def prefix(self, c: Any) -> str:
        """Returns the prefix of the names of all tensors except the head's."""

    @abstractmethod
    def ends(self, c: Any) -> Mapping[str, str]:
        """Returns our path for each tensor outside the layers, the embedding first."""

    def layer(self, c: Any) -> Mapping[str, str]:
        """Returns `block`, for a family whose names depend on its settings."""
        return self.block

    def unused(self, c: Any) -> tuple[str, ...]:
        """Returns globs of the tensors that published weights may have, and that transformers does not use either."""
        return ()

    def is_transposed(self, name: str) -> bool:
        """Returns whether the matrix `name` is stored as [inputs, outputs]."""
        return False


def task_keys(c: Transformer, name: str, language_model: str = "ForCausalLM") -> dict[str, Any]:
    """Returns the keys that tell transformers which head a model has."""
    if not c.classes:
        return {"architectures": [name + language_model]}
    return {
        "architectures": [name + CLASSIFIER],
        "id2label": dict(enumerate(c.classes)),
        "label2id": {label: number for number, label in enumerate(c.classes)},
    }


def stated(config: Json, source: str, defaults: Json, **keys: str) -> dict[str, Any]:
    """Returns the values of some of a config's `keys` under our names. Each must be of its default's kind."""
    found = {ours: config.get(theirs, defaults[ours]) for ours, theirs in keys.items()}
    for name, value in found.items():
        kinds = (bool,) if isinstance(defaults[name], bool) else (int, float, type(defaults[name]))
        if type(value) not in kinds:
            raise UserError(f"The config of {source} gives {value!r} as the model's {name}. Mend it.")
    return found


def global_layers(config: Json, source: str, otherwise: Sequence[int]) -> tuple[int, ...]:
    """Returns the layers without a window, by a config's `layer_types` if it has any."""
    kinds = config.get("layer_types")
    if set(kinds or ()) - {"sliding_attention", "full_attention"}:
        raise refusal(source, "layer_types", kinds)
    return tuple([n for n, kind in enumerate(kinds) if kind != "sliding_attention"] if kinds else otherwise)


def layer_types(c: Any) -> list[str]:
    return ["sliding_attention" if c.at_layer(layer).window else "full_attention" for layer in range(c.layers)]


def mlp_names(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}.{name}_proj.weight": f"{ours}.{name}" for name in ("gate", "up", "down")}


def require_defaults(c: Transformer, kind: str, **fixed: object) -> None:
    """Raises if a model has a setting that the Hugging Face model `kind` cannot have."""
    for name, value in fixed.items():
        if getattr(c, name) != value:
            raise UserError(
                f"This model has {name} = {getattr(c, name)}, and Hugging Face's nearest, {kind}, always has {value}. "
                "So it cannot be exported to that."
            )


def decoder_head(c: Transformer) -> dict[str, str]:
    """Returns Hugging Face's name for a decoder's head, mapped to our path for it."""
    return {"score.weight" if c.classes else HEAD: "head"}


def refusal(source: str, name: str, value: object) -> UserError:
    """Returns the error for a value in a config.json that ftrain does not implement."""
    return unsupported(f"The config of {source}", name, value)
