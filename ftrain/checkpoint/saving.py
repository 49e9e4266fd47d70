"""Writes our checkpoints: a snapshot while training waits, then shards and the manifest in the background."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from upath import UPath

from ftrain.backends import backend_for
from ftrain.checkpoint import storage
from ftrain.checkpoint.loading import state_tensors
from ftrain.checkpoint.manifest import (
    NAME,
    Entry,
    File,
    Manifest,
    Shard,
    checksum,
    read_manifest,
    write_manifest,
)
from ftrain.checkpoint.reading import done, is_distributed, run_dcp
from ftrain.checkpoint.tensor_files import DTYPE_NAMES, header, raw
from ftrain.core.box import Box
from ftrain.core.errors import RunError, UserError
from ftrain.core.state import State

_BAND, _FILE_BYTES, _WRITERS = 1 << 20, 256 << 20, 2


@dataclass(frozen=True)
class _Part:
    path: str
    shape: tuple[int, ...]
    box: Box
    values: Tensor


Written = tuple[dict[str, File], list[tuple[str, Entry]]]


class Saver:
    """On a mesh, every rank makes the same calls. One save is under way at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._buffers: dict[str, Tensor] = {}
        self._group: Any = None

    def save(
        self,
        state: State,
        folder: UPath,
        run: dict[str, Any] | None = None,
        *,
        background: bool = False,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """With `background`, returns once this rank's share is copied aside. The callbacks run on rank 0."""
        self.wait()
        tensors = state_tensors(state)
        if is_distributed(tensors) and self._group is None:
            # A group of its own, since the training step is using the others meanwhile.
            self._group = dist.new_group(backend="gloo")
        share = _Share()
        run_dcp(dcp.save, tensors, storage_writer=share)
        parts = [self._copied(part) for part in share.parts] if background else share.parts
        manifest = Manifest(state.step, state.seed, run or {}, {}, {})
        self._pending = self._thread.submit(self._write, folder, parts, manifest, before_commit, after_commit)
        if not background:
            self.wait()

    def wait(self, block: bool = True) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _copied(self, part: _Part) -> _Part:
        # Buffers are kept, because a copy into fresh memory spends most of its time on page faults.
        values, buffer = part.values, self._buffers.get(part.path)
        if buffer is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
            # numpy asks the kernel for huge pages, which makes even the first copy quick.
            memory = torch.from_numpy(np.empty(values.nbytes, np.uint8)).view(values.dtype).view(values.shape)
            buffer = self._buffers[part.path] = backend_for(values.device.type).pinned(memory)
        return _Part(part.path, part.shape, part.box, buffer.copy_(values))

    def _write(
        self,
        folder: UPath,
        parts: list[_Part],
        manifest: Manifest,
        before: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        rank = dist.get_rank() if self._group else 0
        # Names that no earlier save has used leave a checkpoint in this folder whole until the commit.
        token = secrets.token_hex(4)
        files = {f"shard-{rank:05}-{n:03}-{token}.safetensors": each for n, each in enumerate(_into_files(parts))}

        def write_shards() -> list[Written]:
            storage.make_folder(folder)
            with ThreadPoolExecutor(_WRITERS) as pool:
                return list(pool.map(_write_file, [folder / name for name in files], files.values()))

        def commit(written: list[list[Written]]) -> set[str]:
            for described, entries in (each for ranks in written for each in ranks):
                manifest.files.update(described)
                for path, entry in entries:
                    manifest.tensors.setdefault(path, Entry(entry.shape, entry.dtype, [])).shards.extend(entry.shards)
            before()
            replaced = _files_of(folder)
            write_manifest(folder, manifest)
            return replaced

        try:
            written = self._on_all_ranks(write_shards)
            replaced = self._on_all_ranks(lambda: commit(written) if rank == 0 else set())[0]
        except OSError as error:
            with suppress(OSError):
                for name in {*files, f".{NAME}.partial"} - _files_of(folder):
                    (folder / name).unlink(missing_ok=True)
                storage.remove_if_empty(folder)
            raise RunError(
                f"Could not save the checkpoint {folder}: {error.strerror or error}. Earlier checkpoints are "
                "whole. Make room there, or mend the access, and run again."
            ) from error
        if rank == 0:
            storage.sync(folder.parent)
            for name in replaced:
                (folder / name).unlink(missing_ok=True)
            after()

    def _on_all_ranks(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result; or one rank's error, raised on all, so that none is left waiting."""
        try:
            outcome = work()
        except Exception as error:
            outcome = error if isinstance(error, OSError | RunError) else OSError(repr(error))
        outcomes = [outcome] * (self._group.size() if self._group else 1)
        if self._group:
            dist.all_gather_object(outcomes, outcome, self._group)
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return outcomes


def _files_of(folder: UPath) -> set[str]:
    try:
        return set(read_manifest(folder).files)
    except UserError:
        return set()


def _into_files(parts: list[_Part]) -> list[list[_Part]]:
    files: list[list[_Part]] = []
    room = 0
    # The widest first, which keeps every tensor aligned.
    for part in sorted(parts, key=lambda part: -part.values.itemsize):
        if not files or part.values.nbytes > room:
            files.append([])
            room = _FILE_BYTES
        files[-1].append(part)
        room -= part.values.nbytes
    return files


def _write_file(path: UPath, parts: list[_Part]) -> Written:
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


class _Share(dcp.StorageWriter):
    """Learns from torch's planner what this rank is to write: each replica once, spread evenly."""

    parts: list[_Part]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        self.parts = []
        for item in plan.items:
            values, where = planner.resolve_data(item), item.tensor_data
            assert isinstance(values, Tensor) and where is not None
            if values.numel():
                box = Box(tuple(where.chunk.offsets), tuple(where.chunk.sizes))
                self.parts.append(_Part(item.index.fqn, tuple(where.size), box, values.detach()))
        return done([])

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None: ...

    def finish(self, metadata: dcp.Metadata, results: Any) -> None: ...

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
