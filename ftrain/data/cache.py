"""The on-disk cache: folders that are written once and then only read. Each appears atomically."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import xxhash
from upath import UPath

from ftrain.files import locks
from ftrain.files.cache_root import cache_root

# Increase this whenever a change to the code gives other content for the same key.
_LAYOUT = 2


def cached(key: object, make: Callable[[Path], object]) -> Path:
    """Returns the folder for `key`, which `make` fills first if it does not exist. Other processes wait for that."""
    folder = _folder(key)
    if folder.exists():
        return folder
    with _alone(folder):
        if not folder.exists():
            # Without flock, two processes may get here at once. Both use the folder of the first to finish.
            partial = Path(tempfile.mkdtemp(prefix=f"{folder.name}.partial", dir=folder.parent))
            try:
                make(partial)
                for file in partial.iterdir():
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
                partial.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
            finally:
                for each in folder.parent.glob(f"{folder.name}.partial*") if folder.exists() else [partial]:
                    shutil.rmtree(each, ignore_errors=True)
    return folder


@contextmanager
def note(key: object) -> Iterator[Path]:
    """Yields the path of a small file for `key`, which may not exist yet, and locks it until the block ends."""
    with _alone(folder := _folder(key)):
        yield folder.with_suffix(".json")


def _alone(folder: Path) -> AbstractContextManager[object]:
    # The cache holds the user's text in another form, so it is theirs alone to read.
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return locks.held(UPath(folder.with_suffix(".lease")), UPath(folder.with_suffix(".lock")), None)


def is_cached(key: object) -> bool:
    return _folder(key).exists()


def _folder(key: object) -> Path:
    return cache_root() / "data" / xxhash.xxh3_128_hexdigest(repr((_LAYOUT, key)).encode())


def version(path: Path) -> tuple[object, ...]:
    """Returns a value that changes whenever the file does, for use in cache keys."""
    stat = path.stat()
    return os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def mapped(path: Path, dtype: np.dtype | str, offset: int = 0) -> np.ndarray:
    """Returns a file as a read-only memory-mapped array, which is empty if there is nothing past `offset`."""
    return np.asarray(np.memmap(path, dtype, "r", offset)) if path.stat().st_size > offset else np.empty(0, dtype)
