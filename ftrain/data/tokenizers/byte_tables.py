"""Tokenizers that map each id to fixed bytes: our own, with one token for each byte, and llm.c's."""

import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash

from ftrain.core.errors import UserError
from ftrain.data.formats.token_files import LLMC_HEADER_BYTES, LLMC_TOKENIZER
from ftrain.data.tokenizers.base import Tokenizer

BYTES, LLMC_FILE = "bytes", "llmc_tokenizer.bin"

_SPECIALS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "pad_token": "<|pad|>"}


class _Table(Tokenizer):
    """A tokenizer that decodes by looking up each id's bytes in `pieces`."""

    pieces: Sequence[bytes]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.pieces[id] for id in ids if id < self.size).decode(errors="replace")


class ByteTokenizer(_Table):
    """The byte-level tokenizer: ids 0 to 255 are the bytes of UTF-8, followed by BOS, EOS and PAD."""

    size, fingerprint, bos, eos, pad = 259, BYTES, 256, 257, 258
    pieces = (*(bytes([byte]) for byte in range(256)), *map(str.encode, _SPECIALS.values()))

    named_tokens = _SPECIALS

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _write(self, folder: Path) -> dict[str, Any]:
        # Byte-level BPE with no merges. It spells a printable byte as itself, and the others from U+0100 on.
        letters = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = map(chr, count(256))
        vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(list(_SPECIALS.values()))
        (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), "utf-8")
        return {}


def is_llmc_tokenizer(file: Path) -> bool:
    return np.fromfile(file, "<i4", min(1, file.stat().st_size // 4)).tolist() == [LLMC_TOKENIZER]


class LlmcTokenizer(_Table):
    """A tokenizer read from llm.c's binary file, which can decode but not encode."""

    def __init__(self, file: Path) -> None:
        self._file, content = file, file.read_bytes()
        _, version, self.size, end = np.frombuffer(content[:16].ljust(16, b"\0"), "<i4").tolist()
        self.pieces, at = [], LLMC_HEADER_BYTES
        while at < len(content):
            self.pieces.append(content[at + 1 : at + 1 + content[at]])
            at += 1 + content[at]
        if version not in (1, 2) or at != len(content) or len(self.pieces) != self.size:
            raise UserError(f"{file} is not a whole llm.c tokenizer of version 1 or 2. Write it again.")
        self.eos, self.fingerprint = end if version == 2 else 50256, xxhash.xxh3_64_hexdigest(content)

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        if any(texts):
            raise UserError(
                f"{self._file} is llm.c's tokenizer, which only decodes. Give token files and an empty prompt, "
                'or set data.tokenizer to "openai-community/gpt2".'
            )
        return [np.empty(0, np.uint32) for _ in texts]

    def _write(self, folder: Path) -> None:
        shutil.copyfile(self._file, folder / LLMC_FILE)
