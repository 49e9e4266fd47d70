"""A user's file of token ids, read on demand.

It is not memory-mapped, since a file may change during a run and there may be thousands of them.
"""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ftrain.core.errors import RunError

_OPEN_FILES = 256


class _Descriptor:
    """A file descriptor that closes with its last reference, so a read is safe while other threads open more files."""

    def __init__(self, path: Path) -> None:
        self.number = -1
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


@lru_cache(maxsize=_OPEN_FILES)
def _opened(path: Path, stamp: tuple[int, ...]) -> _Descriptor:
    return _Descriptor(path)


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@dataclass(frozen=True)
class TokenFile:
    """A range of the tokens in a file. It is sliced like an array, and read only when converted to one."""

    name: str
    path: Path
    stamp: tuple[int, ...]
    """The file's inode, size and modification time, which reveal a later change."""
    dtype: np.dtype
    start: int
    """The offset of the first token, in bytes."""
    length: int

    @staticmethod
    def at(name: str, path: Path, dtype: str, start: int = 0) -> "TokenFile":
        """Returns the tokens from byte `start` to the end of the file."""
        stat, kind = path.stat(), np.dtype(dtype)
        return TokenFile(name, path, _stamp(stat), kind, start, (stat.st_size - start) // kind.itemsize)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> "TokenFile":
        kept = range(self.length)[part]
        return replace(self, start=self.start + kept.start * self.dtype.itemsize, length=len(kept))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        try:
            file = _opened(self.path, self.stamp)
            content = os.pread(file.number, self.length * self.dtype.itemsize, self.start)
            if _stamp(os.fstat(file.number)) == self.stamp:
                return np.frombuffer(content, self.dtype)
        except FileNotFoundError:
            pass
        raise RunError(
            f"{self.name} has been changed or removed since the run began. Put it back and run again, which checks "
            "that the data is the same."
        )
