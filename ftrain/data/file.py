"""One file of a source, on the local disk, under the name that the user knows it by."""

import codecs
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from xopen import xopen

from ftrain.core.errors import UserError
from ftrain.data.cache import cached, version
from ftrain.files.text import not_utf8

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def suffix_of(name: str) -> str:
    """Returns a file name's suffix in lower case, ignoring a compression suffix such as ".gz"."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in _COMPRESSED else suffix


@dataclass(frozen=True)
class DataFile:
    """A local data file, which may be compressed, and the name that messages call it by."""

    path: Path
    name: str

    def __str__(self) -> str:
        return self.name

    @cached_property
    def version(self) -> tuple[object, ...]:
        return version(self.path)

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def head(self, size: int) -> bytes:
        """Returns the first `size` bytes of the decompressed content."""
        with self.path.open("rb") as raw, self._unpacked(raw) as content:
            return content.read(size)

    @contextmanager
    def text(self, raw: IO[bytes]) -> Iterator[IO[str]]:
        """Yields the decompressed content as UTF-8 text.

        `raw` is this file, which the caller opens so that it can track how far reading has come.
        """
        try:
            with self._unpacked(raw) as content:
                yield (text := io.TextIOWrapper(content, "utf-8-sig"))
                text.detach()
        except UnicodeDecodeError as error:
            raise not_utf8(f"{self}, line {self._first_bad_line()},", error) from error

    def _first_bad_line(self) -> int:
        with self.path.open("rb") as raw, self._unpacked(raw) as content:
            line, decoder = 1, codecs.getincrementaldecoder("utf-8")()
            try:
                while block := content.read(1 << 20):
                    line += decoder.decode(block).count("\n")
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
        return line

    def plain(self) -> Path:
        """Returns the file's path, or a cached decompressed copy's, for readers that seek or memory-map."""
        with self.path.open("rb") as raw:
            if raw.read(64) == self.head(64):
                return self.path

        def unpack(folder: Path) -> None:
            with self.path.open("rb") as raw, self._unpacked(raw) as content, (folder / "file").open("wb") as out:
                shutil.copyfileobj(content, out)

        return cached(("unpacked", self.version), unpack) / "file"

    @contextmanager
    def _unpacked(self, raw: IO[bytes]) -> Iterator[IO[bytes]]:
        try:
            yield xopen(raw, "rb", threads=0)
        except Exception as error:
            # Each decompressor has errors of its own.
            foreign = type(error).__module__ != "builtins" and not isinstance(error, ValueError)
            if foreign or isinstance(error, EOFError) or (isinstance(error, OSError) and not error.errno):
                raise UserError(f"Cannot unpack {self}: {error}. Copy or fetch it again.") from error
            raise
