"""Files that already hold tokens: llm.c's, Megatron's, and bare integers as nanoGPT writes."""

import struct
from pathlib import Path

import numpy as np

from ftrain.core.errors import UserError
from ftrain.data.cache import mapped
from ftrain.data.file import DataFile
from ftrain.data.tokens import TokenFile

LLMC_HEADER_BYTES, LLMC_TOKENIZER = 1024, 20240328

# The bound on the upper 16 bits of a wide id, which allows ids of up to half a million.
_MOST_HIGH = 8
_MEGATRON = b"MMIDIDX\0\0"
_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_LLMC_OTHERS = {20240326: "model", LLMC_TOKENIZER: "tokenizer"}
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def holds_tokens(file: DataFile, head: bytes) -> bool:
    return file.suffix in (".bin", ".idx") or int.from_bytes(head[:4], "little") in (*_LLMC, *_LLMC_OTHERS)


def read_tokens(file: DataFile, index: DataFile | None) -> TokenFile:
    """Opens a file of token ids. `index` is the Megatron .idx file beside it, if there is one."""
    path = file.plain()
    if index:
        return _megatron(file, path, index)
    size = path.stat().st_size
    magic, version, count = (*np.fromfile(path, "<i4", min(3, size // 4)).tolist(), 0, 0, 0)[:3]
    if magic in _LLMC_OTHERS:
        raise UserError(f"{file} is an llm.c {_LLMC_OTHERS[magic]} file, not tokens. Leave it out of the data.")
    if magic in _LLMC:
        expected, dtype = _LLMC[magic]
        if version != expected:
            raise UserError(f"{file} has llm.c version {version}, and ftrain reads {expected}. Write it again.")
        return _exactly(file, path, dtype, count, LLMC_HEADER_BYTES)
    if size % 2:
        raise UserError(f"{file} has an odd number of bytes, so it is not uint16 tokens. Copy it again.")
    return TokenFile.at(file.name, path, _width(np.fromfile(path, "<u2", min(size // 2, 4096)), size))


def _width(words: np.ndarray, size: int) -> str:
    """Guesses the dtype of a file that has no header, from its first 16-bit words.

    In a file of 32-bit or 64-bit ids, only every second or fourth word is large.
    """
    for step, dtype in ((4, "<u8"), (2, "<u4")):
        if size % (2 * step) == 0 and len(words) >= 8 * step:
            low, high, *rest = words.reshape(-1, step).T
            if (high.max() < _MOST_HIGH <= low.max() // 8 or not high.any()) and low.any() and not np.any(rest):
                return dtype
    return "<u2"


def _megatron(file: DataFile, path: Path, index: DataFile) -> TokenFile:
    header = index.head(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
    magic, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
    listed = mapped(index.plain(), "u1", _MEGATRON_HEADER.size)
    if (magic, version) != (_MEGATRON, 1) or code not in _MEGATRON_TYPES or len(listed) < 12 * sequences:
        raise UserError(f"{index} is not a whole Megatron index of integer tokens, version 1. Write it again.")
    # Sequences lie one after another, so the last one's place and length give the total.
    length, start = listed[: 4 * sequences].view("<i4"), listed[4 * sequences : 12 * sequences].view("<i8")
    dtype = _MEGATRON_TYPES[code]
    return _exactly(file, path, dtype, int(start[-1]) // np.dtype(dtype).itemsize + int(length[-1]) if sequences else 0)


def _exactly(file: DataFile, path: Path, dtype: str, count: int, offset: int = 0) -> TokenFile:
    if (size := path.stat().st_size) != offset + count * np.dtype(dtype).itemsize:
        raise UserError(f"{file} should hold {count:,} tokens, but has {size:,} bytes. Copy it again.")
    return TokenFile.at(file.name, path, dtype, offset)
