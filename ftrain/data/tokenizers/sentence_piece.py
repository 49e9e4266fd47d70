"""A SentencePiece model, such as Llama 2's tokenizer.model."""

import re
import shutil
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ftrain.core.errors import UserError
from ftrain.core.extras import optional
from ftrain.data.tokenizers.base import Tokenizer
from ftrain.data.tokenizers.folder import NAMES, Folder, content_of


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer backed by the `sentencepiece` library, which treats added tokens as transformers does."""

    def __init__(self, file: Path, home: str) -> None:
        self._file, library = file, optional("sentencepiece", extra="sentencepiece", user=str(file))
        try:
            self._model = library.SentencePieceProcessor(model_file=str(file))
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"{file} is no SentencePiece model. For Llama 3, give its tokenizer.json.") from error
        model, self._folder = self._model, Folder(home)
        settings, own = self._folder.settings, model.get_piece_size()
        # After a special token, transformers marks the start of a text only in its legacy mode. Otherwise a
        # noncharacter is put in front to absorb SentencePiece's start marker, and both are then dropped.
        self._guard = "" if settings.get("legacy") else "\ufdd0"
        usual = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "pad_token": model.pad_id()}
        self._ids = {model.id_to_piece(id): id for id in usual.values() if id >= 0}
        named = {name: model.id_to_piece(id) for name, id in usual.items() if id >= 0}
        self.size, specials = own, set(self._ids.values())
        for id, text, flags in self._folder.added():
            known = model.piece_to_id(text) if model.id_to_piece(model.piece_to_id(text)) == text else self.size
            self.size = max(self.size, self._ids.setdefault(text, known if id is None else id) + 1)
            specials |= {self._ids[text]} if flags.get("special") else set()
        self.named_tokens = named | {name: content_of(settings[name]) for name in NAMES if settings.get(name)}
        self.bos, self.eos, self.pad = (self._ids.get(self.named_tokens.get(name, "")) for name in usual)
        self.specials, self.added = frozenset(specials), frozenset(self._ids.values())
        self._added = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or '(?!)'})")
        self.identity, self.template = xxhash.xxh3_64_hexdigest(file.read_bytes()), self._folder.template
        self.fingerprint = f"{self.identity} {self.named_tokens} {self._ids} {bool(self._guard)}"

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        plain = self._model.encode(list(texts)) if texts else []
        return [
            self._located(text)[0] if self._added.search(text) else np.array(ids, np.uint32)
            for text, ids in zip(texts, plain, strict=True)
        ]

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        has_bos = self.bos is not None and self._folder.settings.get("add_bos_token", True)
        return [np.insert(ids, 0, self.bos or 0) if has_bos else ids for ids in self.encode_all(texts)]

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(map(self._located, texts))

    def _located(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        found, at = [], 0
        for number, part in enumerate(self._added.split(text)):
            if number % 2:
                found.append((self._ids[part], at, at + len(part)))
            else:
                lead = len(guard := self._guard * bool(at))
                pieces = self._model.encode(guard + part, return_type="offset_mapping")
                own = zip(pieces["ids"], pieces["offsets"], strict=True)
                found += [(id, at + a - lead, at + b - lead) for id, (a, b) in own if b > (lead or -1)]
            at += len(part)
        table = np.array(found, np.int64).reshape(-1, 3)
        return table[:, 0], table[:, 1:]

    def decode(self, ids: Sequence[int]) -> str:
        texts, own = {id: text for text, id in self._ids.items()}, self._model.get_piece_size()
        parts: list[str] = []
        for is_added, run in groupby((id for id in ids if id < own or id in texts), texts.__contains__):
            first, *rest = run
            has_space = bool(parts and self._guard) and not is_added and self._model.id_to_piece(first)[0] == "\u2581"
            parts += (
                map(texts.__getitem__, [first, *rest])
                if is_added
                else [" " * has_space, self._model.decode([first, *rest])]
            )
        return "".join(parts)

    def _write(self, folder: Path) -> dict[str, Any]:
        shutil.copyfile(self._file, folder / "tokenizer.model")
        self._folder.copy(folder)
        return {"add_bos_token": self.bos is not None, "legacy": False, "tokenizer_class": "LlamaTokenizer"}
