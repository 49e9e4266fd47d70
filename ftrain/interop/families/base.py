"""What a family must say of its Hugging Face form: its config's keys, and its tensors' names."""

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
    """A subclass enters itself into `FORMS`."""

    family: ClassVar[type[Transformer]]
    defaults: ClassVar[Mapping[str, Json]]
    """For each `model_type` that it reads, the settings that transformers assumes where a config is silent."""
    keys: ClassVar[Mapping[str, str]]
    """Our settings that are keys of the config as they stand, with their names there."""
    other_keys: ClassVar[Sequence[str]] = ()
    """Globs of the keys that `read` interprets by itself."""
    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = HARMLESS
    """Keys that change the outputs, with the values that leave them as ours are. Any other value is refused."""
    blocks: ClassVar[str]
    """What the names of the layers begin with."""
    block: ClassVar[Mapping[str, str]]
    """For each tensor of a layer, the paths of ours that are stacked in it."""

    def __init_subclass__(cls) -> None:
        FORMS.append(cls())

    @abstractmethod
    def read(self, settings: dict[str, Any], config: Json, source: str) -> Transformer:
        """Makes our config from a config.json, of which `settings` has what `keys` and `defaults` give."""

    @abstractmethod
    def write(self, c: Any, hints: Json) -> dict[str, Any]:
        """Returns the keys of a config.json beyond `keys`, or in their place. `hints` tell of the model's source."""

    @abstractmethod
    def prefix(self, c: Any) -> str:
        """Returns what the names of all tensors but the head's begin with."""

    @abstractmethod
    def ends(self, c: Any) -> Mapping[str, str]:
        """Returns our path for each tensor outside the layers, the embedding first."""

    def is_transposed(self, name: str) -> bool:
        """Whether this matrix is stored with its inputs first."""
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
    return {"score.weight" if c.classes else HEAD: "head"}


def refusal(source: str, name: str, value: object) -> UserError:
    return unsupported(f"The config of {source}", name, value)
