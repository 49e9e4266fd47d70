"""Files that already hold tokens: llm.c's, and bare uint16 as nanoGPT writes."""

from pathlib import Path

import numpy as np

from ftrain.core.errors import UserError

_HEADER_BYTES = 1024
_LLMC: dict[int, tuple[int, np.dtype]] = {20240520: (1, np.dtype("<u2")), 20240801: (7, np.dtype("<u4"))}
_LLMC_OTHERS = {20240326: "model", 20240328: "tokenizer"}


def map_tokens(path: Path, dtype: np.dtype, offset: int = 0) -> np.ndarray:
    return np.memmap(path, dtype, "r", offset) if path.stat().st_size > offset else np.empty(0, dtype)


def read_token_file(path: Path) -> np.ndarray | None:
    """The file's tokens, memory-mapped; None if it is not a file of tokens."""
    size = path.stat().st_size
    magic, version, count = (*np.fromfile(path, "<i4", min(3, size // 4)).tolist(), 0, 0, 0)[:3]
    if magic in _LLMC_OTHERS:
        raise UserError(f"{path} is an llm.c {_LLMC_OTHERS[magic]} file, not tokens. Leave it out of the data.")
    if magic in _LLMC:
        expected, dtype = _LLMC[magic]
        if version != expected:
            raise UserError(f"{path} has llm.c version {version}, and ftrain reads {expected}. Write it again.")
        if size != _HEADER_BYTES + count * dtype.itemsize:
            raise UserError(f"{path} should hold {count:,} tokens, but has {size:,} bytes. Copy it again.")
        return map_tokens(path, dtype, _HEADER_BYTES)
    if path.suffix.lower() != ".bin":
        return None
    if path.with_suffix(".idx").exists():
        raise UserError(f"{path} has a Megatron index, which ftrain does not read. Give llm.c or uint16 tokens.")
    if size % 2:
        raise UserError(f"{path} has an odd number of bytes, so it is not uint16 tokens. Copy it again.")
    return map_tokens(path, np.dtype("<u2"))
