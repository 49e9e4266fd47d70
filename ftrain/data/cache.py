"""Folders that are made once and then only read. One appears whole or not at all."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from platformdirs import user_cache_path


def cached(key: object, make: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `make` fills if there is none yet. Other processes wait for it."""
    folder = _folder(key)
    if folder.exists():
        return folder
    # The cache holds the user's text in another form, so it is theirs alone to read.
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                for file in partial.iterdir():
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def is_cached(key: object) -> bool:
    return _folder(key).exists()


def _folder(key: object) -> Path:
    root = Path(os.environ.get("FTRAIN_CACHE") or user_cache_path("ftrain"))
    return root / "data" / xxhash.xxh3_128_hexdigest(repr(key).encode())


def version(path: Path) -> tuple[object, ...]:
    """Changes whenever the file does."""
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def mapped(path: Path, dtype: np.dtype | str, offset: int = 0) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset)) if path.stat().st_size > offset else np.empty(0, dtype)
