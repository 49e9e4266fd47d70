"""A user's file of tokens, read on demand. It is not mapped, since a file may change and there may be thousands."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ftrain.core.errors import RunError

_OPEN_FILES = 256


class _Descriptor:
    """It closes with its last user, so that a read is safe while another thread opens more."""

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
    """A stretch of it, which can be sliced as an array is."""

    name: str
    path: Path
    stamp: tuple[int, ...]
    dtype: np.dtype
    start: int
    """In bytes."""
    length: int

    @staticmethod
    def at(name: str, path: Path, dtype: str, start: int = 0) -> "TokenFile":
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
