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
    """A new file, which is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())


def open_exactly(path: UPath) -> IO[bytes]:
    """For reading. A store's client would fetch far ahead of each read."""
    return path.open("rb") if is_local(path) else path.fs.open(path.path, "rb", cache_type="none")


def write_atomically(path: UPath, content: bytes) -> None:
    """Readers see the old content or the new. An object store's own writes already work so."""
    target = path.with_name(f".{path.name}.partial") if is_local(path) else path
    with durable(target) as file:
        file.write(content)
    if is_local(path):
        os.replace(str(target), str(path))
        sync(path.parent)


def sync(path: UPath) -> None:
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
