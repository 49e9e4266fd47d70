"""Paths on a local disk or an object store, and writes that survive a crash."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import IO

from upath import UPath

from ftrain.core.errors import UserError
from ftrain.files.hub import require_whole_url

Location = str | PathLike[str] | UPath


def locate(location: Location) -> UPath:
    """Returns a local path or an fsspec URL as a `UPath`. Raises if the URL's store cannot be opened."""
    if isinstance(location, UPath):
        return location
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return UPath(text)
    require_whole_url(text)
    try:
        path = UPath(text, use_listings_cache=False)
        path.fs  # noqa: B018 - loads the store's client
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {text}: {error}. For s3://, install ftrain's extra `s3`.") from error
    return path


def is_local(path: UPath) -> bool:
    return not path.protocol


@contextmanager
def durable(path: UPath) -> Iterator[IO[bytes]]:
    """Opens a new file for writing, and makes sure that it is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())


def open_exactly(path: UPath) -> IO[bytes]:
    """Opens a file for reading without read-ahead on an object store, whose client would fetch far too much."""
    return path.open("rb") if is_local(path) else path.fs.open(path.path, "rb", cache_type="none")


def write_atomically(path: UPath, content: bytes) -> None:
    """Writes a file so that readers see either the old content or the new. An object store does that by itself."""
    target = path.with_name(f".{path.name}.partial") if is_local(path) else path
    with durable(target) as file:
        file.write(content)
    if is_local(path):
        os.replace(str(target), str(path))
        sync(path.parent)


def sync(path: UPath) -> None:
    """Flushes a local file or folder to the disk. It does nothing on an object store."""
    if is_local(path):
        descriptor = os.open(str(path), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(path: UPath) -> None:
    if is_local(path):
        path.mkdir(parents=True, exist_ok=True)


def children(folder: UPath) -> list[UPath]:
    """Returns a folder's entries sorted by name, or an empty list if there is no such folder."""
    return sorted(folder.iterdir(), key=lambda path: path.name) if folder.is_dir() else []


def remove_if_empty(folder: UPath) -> None:
    if is_local(folder) and folder.is_dir() and not children(folder):
        folder.rmdir()


def move(source: UPath, target: UPath) -> None:
    make_folder(target.parent)
    if is_local(source):
        os.rename(str(source), str(target))
        return
    # A store has no folders to rename. All is copied before anything is removed.
    files = source.fs.find(source.path)
    for file in files:
        source.fs.cp_file(file, target.path + file.removeprefix(source.path))
    for file in files:
        source.fs.rm_file(file)
