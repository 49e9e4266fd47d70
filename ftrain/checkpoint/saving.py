"""Writes our checkpoints: a snapshot while training waits, then shards and the manifest in the background."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from pydantic import TypeAdapter
from upath import UPath

from ftrain.checkpoint import storage
from ftrain.checkpoint.loading import state_tensors
from ftrain.checkpoint.manifest import (
    NAME,
    Damaged,
    Entry,
    File,
    Manifest,
    Shard,
    checksum,
    is_shard,
    read_manifest,
    write_manifest,
)
from ftrain.checkpoint.record import RunRecord
from ftrain.checkpoint.snapshot import Part, Snapshots, own_parts
from ftrain.checkpoint.tensor_files import DTYPE_NAMES, header, raw
from ftrain.core.box import Box
from ftrain.core.errors import RunError, UserError
from ftrain.core.redaction import redacted
from ftrain.core.state import State
from ftrain.runtime.hosts import Hosts

_BAND, _FILE_BYTES, _WRITERS, _LIST_READERS = 1 << 20, 256 << 20, 2, 16

Written = tuple[dict[str, File], list[tuple[str, Entry]]]
"""The manifest's records for one written file: the file's own, and an entry for each shard in it."""
LIST = TypeAdapter(list[Written])


class Saver:
    """A writer of checkpoints, one at a time. On a mesh, every rank must make the same calls."""

    def __init__(self, ranks: Hosts | None = None) -> None:
        """Creates a saver. For background saves, nothing else may communicate through `ranks`."""
        self._ranks, self._thread, self._snapshots = ranks or Hosts(), ThreadPoolExecutor(1, "checkpoint"), Snapshots()
        self._pending: Future[None] | None = None

    def save(
        self,
        state: State,
        folder: UPath,
        run: RunRecord | None = None,
        *,
        background: bool = False,
        check: Callable[[], None] = lambda: None,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Saves `state` into `folder`. With `background`, it returns once this rank's shards are copied to the host.

        The callbacks run on rank 0. `check` runs before anything is written, and again before the commit, which is the
        writing of the manifest.
        """
        self.wait()
        parts = own_parts(state_tensors(state), self._ranks.rank)
        parts = self._snapshots.take(parts) if background else parts
        manifest = Manifest(state.step, state.seed, redacted(run or {}), {}, {})
        self._pending = self._thread.submit(self._write, folder, parts, manifest, check, before_commit, after_commit)
        if not background:
            self.wait()

    def wait(self, block: bool = True) -> None:
        """Waits for the pending save, and raises its error if it failed. Without `block`, it only checks."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _write(self, folder: UPath, parts: list[Part], manifest: Manifest, *callbacks: Callable[[], None]) -> None:
        ranks, (check, before, after) = self._ranks, callbacks
        replaced: set[str] = set()
        own: list[str] = []

        def begin() -> str:
            check()
            replaced.update(_files_to_replace(folder))
            # Names that no earlier save has used leave a checkpoint in this folder whole until the commit.
            return secrets.token_hex(4)

        def list_of(rank: int) -> UPath:
            return folder / f"shard-{rank:05}-list-{token}.json"

        def write_shards() -> list[Written]:
            files = {f"shard-{ranks.rank:05}-{n:03}-{token}.safetensors": p for n, p in enumerate(_into_files(parts))}
            own.extend([*files, list_of(ranks.rank).name])
            storage.make_folder(folder)
            with ThreadPoolExecutor(_WRITERS) as pool:
                written = list(pool.map(_write_file, [folder / name for name in files], files.values()))
            # Lists of shards pass through the folder, so that only rank 0 ever holds those of other ranks.
            if ranks.rank:
                list_of(ranks.rank).write_bytes(LIST.dump_json(written))
            return written

        def taken(rank: int) -> list[Written]:
            found = LIST.validate_json(list_of(rank).read_bytes())
            list_of(rank).unlink()
            return found

        def commit() -> None:
            with ThreadPoolExecutor(_LIST_READERS) as pool:
                for each in (written, *pool.map(taken, range(1, ranks.size))):
                    add_to(manifest, each)
            check()
            before()
            write_manifest(folder, manifest)

        try:
            token = ranks.on_first(begin)
            written = ranks.on_all(write_shards)
            ranks.on_first(commit)
        except UserError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            # A rank that has lost contact with rank 0 keeps its files, since the commit may have happened.
            if ranks.size == 1 or isinstance(error, OSError | RunError):
                _remove_unused(folder, own)
            if isinstance(error, RunError):
                raise
            raise RunError(
                f"Could not save the checkpoint {folder}: {getattr(error, 'strerror', None) or error}. Earlier "
                "checkpoints are whole. Make room there, or mend the access, and run again."
            ) from error
        if ranks.rank == 0:
            storage.sync(folder.parent)
            for name in replaced:
                (folder / name).unlink(missing_ok=True)
            after()


def add_to(manifest: Manifest, written: list[Written]) -> None:
    """Adds written files and their shards to the manifest."""
    for described, entries in written:
        manifest.files.update(described)
        for path, entry in entries:
            manifest.tensors.setdefault(path, Entry(entry.shape, entry.dtype, [])).shards.extend(entry.shards)


def _files_to_replace(folder: UPath) -> set[str]:
    """Returns the files of the checkpoint already in `folder`. Raises if its manifest.json is another program's."""
    if not (folder / NAME).exists():
        return set()
    try:
        return set(read_manifest(folder).files)
    except Damaged:
        if any(map(is_shard, storage.children(folder))):
            return set()
    raise UserError(f"{folder / NAME} is no checkpoint's, and saving would replace it. Choose another folder.")


def _remove_unused(folder: UPath, names: list[str]) -> None:
    with suppress(Exception):
        used = _files_to_replace(folder)
        for name in {*names, f".{NAME}.partial"} - used if names else ():
            (folder / name).unlink(missing_ok=True)
        storage.remove_if_empty(folder)


def _into_files(parts: list[Part]) -> list[list[Part]]:
    files: list[list[Part]] = []
    room = 0
    # The widest dtypes go first, which keeps every tensor aligned.
    for part in sorted(parts, key=lambda part: -part.values.itemsize):
        if not files or part.values.nbytes > room:
            files.append([])
            room = _FILE_BYTES
        files[-1].append(part)
        room -= part.values.nbytes
    return files


def _write_file(path: UPath, parts: list[Part]) -> Written:
    opening = header({part.path: (part.box.sizes, part.values.dtype) for part in parts})
    entries, start = [], len(opening)
    with storage.durable(path) as file:
        file.write(opening)
        for part in parts:
            checksums = []
            for band in Box.whole(part.box.sizes).bands(_BAND):
                content = raw(part.values[band.slices].cpu().contiguous())
                checksums.append(checksum(content))
                file.write(content)
            shard = Shard(path.name, start, part.box.offsets, part.box.sizes, _BAND, checksums)
            entries.append((part.path, Entry(part.shape, DTYPE_NAMES[part.values.dtype], [shard])))
            start += part.values.nbytes
    return {path.name: File(start, len(opening), checksum(opening))}, entries
