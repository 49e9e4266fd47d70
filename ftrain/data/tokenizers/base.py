"""What every tokenizer offers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ftrain.core.errors import UserError
from ftrain.files.text import read_json

CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"

# The last place that no tokenizer's pattern joins across: after a lone newline, or before a lone space.
LAST_GAP = re.compile(r".*(?:\S\n(?=\w)|\w(?= \w))", re.DOTALL)


class Tokenizer(ABC):
    size: int
    fingerprint: str
    """A digest of what `encode_all` does."""
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    named_tokens: Mapping[str, str] = MappingProxyType({})
    """What the template calls `bos_token` and the like."""
    specials: frozenset[int] = frozenset()
    added: frozenset[int] = frozenset()
    """The ids that were put on top of its own vocabulary."""

    @cached_property
    def identity(self) -> str:
        """Of its main file. A token that the folder adds matters to a run only if the data has it."""
        return self.fingerprint

    @cached_property
    def template(self) -> str | None:
        """For chats. Looked for late, since that may take the network."""
        return None

    def encode(self, text: str | Sequence[str]) -> Any:
        """Returns a text's ids as a list, with the special tokens that transformers would put around it.

        Several texts give an array for each, with no special tokens added.
        """
        return self.encode_whole([text])[0].tolist() if isinstance(text, str) else self.encode_all(text)

    @abstractmethod
    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, with no special tokens added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelled out, and ids that the tokenizer lacks are left out."""

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        """With the tokens that the exported tokenizer puts around a text, such as [CLS] and [SEP]."""
        return self.encode_all(texts)

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[np.ndarray, int]]:
        """As `encode_whole`, with how many of the ids belong to the second text."""
        firsts, seconds = (self.encode_whole([pair[side] for pair in pairs]) for side in (0, 1))
        return [(np.concatenate(both), len(both[1])) for both in zip(firsts, seconds, strict=True)]

    @cached_property
    def opening(self) -> Sequence[int]:
        """The BOS token, if a whole text begins with it."""
        return [self.bos] if self.bos is not None and self.encode_whole([""])[0][:1].tolist() == [self.bos] else []

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids and their [start, end] in it."""
        raise UserError("A chat template needs a tokenizer that reads special tokens. Set data.tokenizer to one.")

    def export(self, folder: Path, pads: bool = False) -> None:
        """Writes the files from which transformers, and `load_tokenizer`, load it. `pads` asks for a padding token."""
        if (defaults := self._write(folder)) is None:
            return
        own = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
        settings = {"model_input_names": ["input_ids", "attention_mask"], **self.named_tokens, **defaults}
        settings |= {key: value for key, value in own.items() if value is not None}
        # The generic class makes transformers follow tokenizer.json, whatever the model's type suggests.
        settings["tokenizer_class"] = defaults.get("tokenizer_class", "PreTrainedTokenizerFast")
        if pads and self.pad is None and self.eos is not None:
            settings["pad_token"] = self.named_tokens["eos_token"]
        if self.template is not None:
            (folder / TEMPLATE).write_text(self.template, "utf-8")
            settings |= {"chat_template": self.template} if "chat_template" in settings else {}
        (folder / CONFIG).write_text(json.dumps(settings, indent=2))

    @abstractmethod
    def _write(self, folder: Path) -> dict[str, Any] | None:
        """Its own files. Returns defaults for tokenizer_config.json, if it has one."""
