"""Any tokenizer that Hugging Face's library reads from a tokenizer.json, with its settings and chat template."""

import shutil
import struct
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash

from ftrain.core.errors import UserError
from ftrain.core.files import model_file, read_json, read_text
from ftrain.data.tokenizers.base import CONFIG, Tokenizer, write_config

_TEMPLATE = "chat_template.jinja"
_COMPANIONS = (CONFIG, "special_tokens_map.json", _TEMPLATE)
_USUAL = {
    "bos_token": (),
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": (),
}


def read_template(home: str) -> str | None:
    file = model_file(home, _TEMPLATE)
    template = read_text(file) if file else _settings(home).get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each.get("name") == "default"), None)
    return template or None


def _settings(home: str) -> dict[str, Any]:
    return read_json(config) if (config := model_file(home, CONFIG)) else {}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, file: Path, home: str) -> None:
        self._file, self._home, text = file, home, read_text(file)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{file} is not a Hugging Face tokenizer.json ({error}).") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        settings = _settings(home)
        ids = {name: self._first_known(settings.get(name), *usual) for name, usual in _USUAL.items()}
        self.bos, self.eos, self.pad, _ = ids.values()
        self.named_tokens = {name: str(self._tokenizer.id_to_token(id)) for name, id in ids.items() if id is not None}
        added = self._tokenizer.get_added_tokens_decoder()
        self.specials = frozenset(id for id, token in added.items() if token.special or id == self.eos)
        self.fingerprint = xxhash.xxh3_64_hexdigest(f"{self.eos} {text}".encode())

    @cached_property
    def template(self) -> str | None:
        return read_template(self._home)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return _ids(self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False))

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        return _ids(self._tokenizer.encode_batch_fast(list(texts)))

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return [(np.array(each.ids, np.int64), np.array(each.offsets).reshape(-1, 2)) for each in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def export(self, folder: Path) -> None:
        shutil.copyfile(self._file, folder / "tokenizer.json")
        for name in _COMPANIONS:
            if companion := model_file(self._home, name):
                shutil.copyfile(companion, folder / name)
        write_config(folder, self.named_tokens)

    def _first_known(self, *tokens: str | dict | None) -> int | None:
        texts = (token["content"] if isinstance(token, dict) else token for token in tokens if token)
        return next((id for text in texts if (id := self._tokenizer.token_to_id(text)) is not None), None)


def _ids(encodings: Sequence[tokenizers.Encoding]) -> list[np.ndarray]:
    # Three times as fast as numpy's own reading of a list.
    return [np.frombuffer(struct.pack(f"{len(each)}I", *each.ids), np.uint32) for each in encodings]
