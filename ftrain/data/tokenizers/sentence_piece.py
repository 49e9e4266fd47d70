"""A SentencePiece model, such as Llama 2's tokenizer.model."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from ftrain.core.errors import UserError
from ftrain.core.extras import optional
from ftrain.data.tokenizers.base import Tokenizer, write_config
from ftrain.data.tokenizers.huggingface import read_template


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, file: Path, home: str) -> None:
        self._file, library = file, optional("sentencepiece", extra="sentencepiece", user=str(file))
        try:
            self._model = library.SentencePieceProcessor(model_file=str(file))
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"{file} is no SentencePiece model. For Llama 3, give its tokenizer.json.") from error
        self.size, self.fingerprint = self._model.get_piece_size(), xxhash.xxh3_64_hexdigest(file.read_bytes())
        ids = self._model.bos_id(), self._model.eos_id(), self._model.pad_id()
        self.bos, self.eos, self.pad = (id if id >= 0 else None for id in ids)
        self.template = read_template(home)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.uint32) for ids in self._model.encode(list(texts))] if texts else []

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [ids if self.bos is None else np.insert(ids, 0, self.bos) for ids in self.encode(texts)]

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        raise UserError(
            f"{self._file} comes with a chat template, whose special tokens SentencePiece cannot read. "
            "Load and save the tokenizer with transformers, which writes a tokenizer.json."
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([id for id in ids if id < self.size])

    def export(self, folder: Path) -> None:
        shutil.copyfile(self._file, folder / "tokenizer.model")
        write_config(folder, {"add_bos_token": self.bos is not None, "chat_template": self.template}, "LlamaTokenizer")
