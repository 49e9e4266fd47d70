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
from ftrain.data.tokenizers.base import CONFIG, LAST_GAP, Tokenizer, write_config

# The library takes over a hundred bytes for each character of a text.
_LONG = 1 << 20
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
        short = iter(_ids(self._tokenizer.encode_batch_fast(_short(texts), add_special_tokens=False)))
        return [next(short) if len(text) <= _LONG else self._in_windows(text)[0] for text in texts]

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        def long(text: str) -> np.ndarray:
            frame = self._tokenizer.encode("a")
            own = [number for number, sequence in enumerate(frame.sequence_ids) if sequence is not None]
            return np.array([*frame.ids[: own[0]], *self._in_windows(text)[0], *frame.ids[own[-1] + 1 :]], np.uint32)

        short = iter(_ids(self._tokenizer.encode_batch_fast(_short(texts))))
        return [next(short) if len(text) <= _LONG else long(text) for text in texts]

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        short = map(_located, self._tokenizer.encode_batch(_short(texts), add_special_tokens=False))
        return [next(short) if len(text) <= _LONG else self._in_windows(text) for text in texts]

    def _in_windows(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """As one text. Some tokenizers mark a start, so a window begins a character early, and drops its tokens."""
        ids, places, start, lead = [], [], 0, 0
        while start < len(text):
            gap = LAST_GAP.match(text, start, start + _LONG) if start + _LONG < len(text) else None
            stop = gap.end() if gap else start + _LONG
            found, offsets = _located(self._tokenizer.encode(text[start - lead : stop], add_special_tokens=False))
            is_own = offsets[:, 1] > (lead or -1)
            ids.append(found[is_own])
            places.append(offsets[is_own] + start - lead)
            start, lead = stop, bool(gap)
        return np.concatenate(ids), np.concatenate(places)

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


def _short(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if len(text) <= _LONG]


def _located(encoding: tokenizers.Encoding) -> tuple[np.ndarray, np.ndarray]:
    return np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)


def _ids(encodings: Sequence[tokenizers.Encoding]) -> list[np.ndarray]:
    # Three times as fast as numpy's own reading of a list.
    return [np.frombuffer(struct.pack(f"{len(each)}I", *each.ids), np.uint32) for each in encodings]
