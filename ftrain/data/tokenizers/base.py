"""What every tokenizer offers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import numpy as np

from ftrain.core.files import read_json

CONFIG = "tokenizer_config.json"

# The last place that no tokenizer's pattern joins across: after a lone newline, or before a lone space.
LAST_GAP = re.compile(r".*(?:\S\n(?=\w)|\w(?= \w))", re.DOTALL)


class Tokenizer(ABC):
    size: int
    fingerprint: str
    """Of what `encode` does."""
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    named_tokens: Mapping[str, str] = MappingProxyType({})
    """What the template calls `bos_token` and the like."""
    specials: frozenset[int] = frozenset()

    @cached_property
    def template(self) -> str | None:
        """For chats. Looked for late, since that may take the network."""
        return None

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, with no special tokens added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelled out, and ids that the tokenizer lacks are left out."""

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        """With the tokens that the exported tokenizer puts around a text, such as [CLS] and [SEP]."""
        return self.encode(texts)

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids and their [start, end] in it. One with a template has to."""
        raise NotImplementedError

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes the files from which transformers, and `load_tokenizer`, load it."""


def write_config(folder: Path, defaults: Mapping[str, object], kind: str = "PreTrainedTokenizerFast") -> None:
    """The generic class makes transformers follow tokenizer.json, whatever the model's type suggests."""
    own = (
        {key: value for key, value in read_json(folder / CONFIG).items() if value is not None}
        if (folder / CONFIG).exists()
        else {}
    )
    (folder / CONFIG).write_text(json.dumps({**defaults, **own, "tokenizer_class": kind}, indent=2))
