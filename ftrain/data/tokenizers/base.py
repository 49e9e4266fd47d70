"""The interface that every tokenizer implements."""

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

# Finds the last place to cut a text without changing its tokens: after a lone newline, or before a lone space.
LAST_GAP = re.compile(r".*(?:\S\n(?=\w)|\w(?= \w))", re.DOTALL)


class Tokenizer(ABC):
    """The base class of tokenizers, which convert between text and token ids."""

    size: int
    fingerprint: str
    """A digest that changes whenever the results of `encode_all` could."""
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    named_tokens: Mapping[str, str] = MappingProxyType({})
    """The text of each special token, by the name that chat templates use for it, such as `bos_token`."""
    specials: frozenset[int] = frozenset()
    added: frozenset[int] = frozenset()
    """The ids of the tokens that were added to the base vocabulary."""

    @cached_property
    def identity(self) -> str:
        """A digest of the tokenizer's main file, which must match for a run to resume.

        It leaves out tokens that other files add, since those matter to a run only if the data contains them.
        """
        return self.fingerprint

    @cached_property
    def template(self) -> str | None:
        """The chat template, if any. It is looked up on first use, since that may need the network."""
        return None

    def encode(self, text: str | Sequence[str]) -> Any:
        """Returns a text's ids as a list, with the special tokens that transformers would put around it.

        Several texts give an array for each, with no special tokens added.
        """
        return self.encode_whole([text])[0].tolist() if isinstance(text, str) else self.encode_all(text)

    @abstractmethod
    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's ids, with no special tokens added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`. Special tokens are spelled out, and ids outside the vocabulary are skipped."""

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's ids inside the special tokens that the exported tokenizer adds, such as [CLS]."""
        return self.encode_all(texts)

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[np.ndarray, int]]:
        """Returns each pair's ids, with special tokens, and how many of them belong to the second text."""
        firsts, seconds = (self.encode_whole([pair[side] for pair in pairs]) for side in (0, 1))
        return [(np.concatenate(both), len(both[1])) for both in zip(firsts, seconds, strict=True)]

    @cached_property
    def opening(self) -> Sequence[int]:
        """The ids that open a document: the BOS token if `encode_whole` adds it, and otherwise none."""
        return [self.bos] if self.bos is not None and self.encode_whole([""])[0][:1].tolist() == [self.bos] else []

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each text's ids, and the [start, end] character offsets of each token."""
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
        """Writes the tokenizer's own files. Returns defaults for tokenizer_config.json, or None to write no config."""
