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
    """For each Hugging Face tensor of a layer, the space-separated paths of our tensors that are stacked in it."""

    def __init_subclass__(cls) -> None:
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


def decoder_head(c: Transformer) -> dict[str, str]:
    """Returns Hugging Face's name for a decoder's head, mapped to our path for it."""
    return {"score.weight" if c.classes else HEAD: "head"}


def refusal(source: str, name: str, value: object) -> UserError:
    """Returns the error for a value in a config.json that ftrain does not implement."""
    return unsupported(f"The config of {source}", name, value)
