"""Tokenizers: bytes, or any that Hugging Face's library reads from a tokenizer.json."""

import json
import shutil
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Protocol

import numpy as np
import tokenizers
import xxhash

from ftrain.core.errors import UserError
from ftrain.core.files import model_file, read_json, read_text

BYTES = "bytes"

_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer(Protocol):
    size: int
    bos: int | None
    eos: int | None
    fingerprint: str

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, with no special tokens added."""

    def export(self, folder: Path) -> None:
        """Writes the files from which transformers loads this tokenizer."""


def load_tokenizer(source: str) -> Tokenizer:
    """`source` is "bytes", a tokenizer.json, a folder that holds one, or a hub name."""
    return ByteTokenizer() if source == BYTES else HuggingFaceTokenizer(source)


class ByteTokenizer:
    """Ids 0 to 255 are UTF-8's bytes; then come BOS, EOS and PAD."""

    size, fingerprint = 259, BYTES
    bos: int | None = 256
    eos: int | None = 257

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def export(self, folder: Path) -> None:
        # Byte-level BPE with no merges. It spells a printable byte as itself, and the others from U+0100 on.
        letters = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = map(chr, count(256))
        vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        specials = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "pad_token": "<|pad|>"}
        tokenizer.add_special_tokens(list(specials.values()))
        tokenizer.save(str(folder / "tokenizer.json"))
        _write_config(folder, specials)


class HuggingFaceTokenizer:
    def __init__(self, source: str) -> None:
        is_file = Path(source).is_file()
        self._file = Path(source) if is_file else model_file(source, "tokenizer.json")
        self._home = str(Path(source).parent) if is_file else source
        if self._file is None:
            raise UserError(f'Found no tokenizer.json at {source}. Set data.tokenizer to one, or to "bytes".')
        text = read_text(self._file)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{self._file} is not a Hugging Face tokenizer.json ({error}).") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        config = model_file(self._home, "tokenizer_config.json")
        settings = read_json(config) if config else {}
        self.bos = self._first_known(settings.get("bos_token"))
        self.eos = self._first_known(settings.get("eos_token"), *_USUAL_ENDS)
        self.fingerprint = xxhash.xxh3_64_hexdigest(f"{self.eos} {text}".encode())

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def export(self, folder: Path) -> None:
        shutil.copyfile(str(self._file), folder / "tokenizer.json")
        for name in _COMPANIONS:
            if companion := model_file(self._home, name):
                shutil.copyfile(companion, folder / name)
        ends = {"bos_token": self.bos, "eos_token": self.eos}
        _write_config(folder, {name: self._tokenizer.id_to_token(id) for name, id in ends.items() if id is not None})

    def _first_known(self, *tokens: str | dict | None) -> int | None:
        texts = (token["content"] if isinstance(token, dict) else token for token in tokens if token)
        return next((id for text in texts if (id := self._tokenizer.token_to_id(text)) is not None), None)


def _write_config(folder: Path, defaults: Mapping[str, str | None]) -> None:
    """The generic class makes transformers follow tokenizer.json, whatever the model's type suggests."""
    path = folder / "tokenizer_config.json"
    settings = (
        dict(defaults) | (read_json(path) if path.exists() else {}) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    )
    path.write_text(json.dumps(settings, indent=2))
