"""What a run puts into its checkpoints, and what it writes only once: the tokenizer and frozen weights."""

import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ftrain.checkpoint import storage
from ftrain.checkpoint.frozen import Base, checksum_of
from ftrain.checkpoint.history import History
from ftrain.checkpoint.pretrained import describe
from ftrain.checkpoint.saving import Saver
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.data.tokenizers import BYTES
from ftrain.trainer.job import Job


class Checkpoints:
    def __init__(self, job: Job, saved: int, base: Base | None, before_commit: Callable[[], None]) -> None:
        """`saved` is the step of the checkpoint that the run starts from."""
        self.job, self.saved, self.base, self.before_commit = job, saved, base, before_commit
        self.history, self._saver = History(storage.locate(job.spec.out)), Saver()

    def save(self, state: State, rows: int, tokens: int, background: bool) -> None:
        step, base = state.step, self.base
        if step > self.saved:
            if base and base.kept and not self.saved:
                kept = _only(state.params, set(base.kept).__contains__)
                self._saver.save(State(kept, {}, 0, {}, state.seed), self.history.frozen_at(base.folder))
            frozen = {*base.taken, *base.kept} if base else set()
            self._saver.save(
                replace(state, params=_only(state.params, lambda path: path not in frozen)),
                self.history.at(step),
                self._record() | {"rows": rows, "tokens": tokens},
                background=background,
                before_commit=self._commit,
                after_commit=lambda: self.history.prune(step, self.job.spec.checkpoint.keep),
            )
            self.saved = step
        self._saver.wait(block=not background)

    def check(self) -> None:
        """Raises the error of a background save that has failed."""
        self._saver.wait(block=False)

    def _record(self) -> dict[str, Any]:
        job, architecture = self.job, self.job.architecture
        return {
            "spec": job.spec.model_dump(exclude_none=True),
            "identity": job.identity,
            "model": describe(architecture.config),
            "lora": architecture.lora and asdict(architecture.lora),
            "base": self.base and asdict(self.base),
            "tokenizer": job.tokenizer_name,
            "tokenizer_copy": self._tokenizer_copy,
            "chat": job.data.is_chat,
            "hints": job.hints,
        }

    @cached_property
    def _tokenizer_copy(self) -> str | None:
        """None also if the hub is out of reach for an optional file, which must not cost the checkpoint."""
        tokenizer = self.job.architecture.origin.tokenizer
        with suppress(UserError):
            if self.job.tokenizer_name not in (None, BYTES):
                return xxh3_64_hexdigest(
                    repr((tokenizer.fingerprint, tokenizer.template, dict(tokenizer.named_tokens))).encode()
                )
        return None

    def _commit(self) -> None:
        self.before_commit()
        tokenizer, target = (
            self.job.architecture.origin.tokenizer,
            self.history.tokenizer_at(self._tokenizer_copy or ""),
        )
        if self._tokenizer_copy and storage.is_local(target) and not target.exists():
            storage.make_folder(target.parent)
            with suppress(UserError), tempfile.TemporaryDirectory(prefix=".", dir=str(target.parent)) as scratch:
                (folder := Path(scratch, "copy")).mkdir()
                tokenizer.export(folder)
                for file in folder.iterdir():
                    storage.sync(storage.locate(file))
                folder.rename(str(target))


def base_of(job: Job) -> Base | None:
    """For a run that starts now. Another run's checkpoint is no lasting source, since retention removes it."""
    architecture, pretrained = job.architecture, job.architecture.origin.pretrained
    if not (frozen := [path for path, tensor in job.plan.tensors.items() if not tensor.trainable]):
        return None
    source, own = pretrained.source if pretrained else None, architecture.base_weights
    taken = [path for path in frozen if source and path in own and path not in architecture.adapter_weights]
    kept = sorted({*frozen} - {*taken})
    return job.from_rank_zero(lambda: Base(source, taken, checksum_of(own, taken), secrets.token_hex(4), kept))


def _only(params: tree.Tree, is_wanted: Callable[[str], bool]) -> tree.Tree:
    return tree.map_with_path(lambda path, x: x if is_wanted(path) else None, params)
