"""What a run puts into its checkpoints, and what it writes only once: the tokenizer and frozen weights."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from ftrain.checkpoint import storage
from ftrain.checkpoint.history import History
from ftrain.checkpoint.record import RunRecord
from ftrain.checkpoint.retention import Retention, Terms
from ftrain.checkpoint.saving import Saver
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.data.tokenizers import BYTES
from ftrain.interop.pretrained import describe
from ftrain.runtime.hosts import hosts
from ftrain.spec.job import Job
from ftrain.trainer.best import BestSoFar
from ftrain.trainer.reference_pass import reference_name
from ftrain.trainer.resume import Start
from ftrain.trainer.run_folder import RunFolder


class Checkpoints:
    """The writer of a run's checkpoints, which also removes the old ones."""

    def __init__(self, job: Job, start: Start, folder: RunFolder | None) -> None:
        """Prepares to save, on every rank. `folder` is None on all but rank 0."""
        self.job, self.base, self.weights, self.folder = job, start.base, start.weights, folder
        self.reference, self.best = reference_name(job, start), BestSoFar(job, start.run.get("best"))
        self.saved = 0 if start.is_branch else start.state.step
        """The step of this run's newest checkpoint, or 0 if it has none."""
        self.history, wanted = History(storage.locate(job.spec.out)), job.spec.checkpoint
        self._retention = Retention(self.history, wanted.keep, wanted._keep_was_given)
        ranks = hosts(job.plan.mesh.size > 1, "saving")
        ranks.timeout = max(ranks.timeout, timedelta(seconds=job.spec.train.timeout))
        self._saver = Saver(ranks)

    def save(
        self, state: State, rows: int, tokens: int, background: bool, is_sound: bool, only_best: bool = False
    ) -> None:
        """Saves `state`, unless its step is already saved.

        A checkpoint that is not sound, because it follows a failure or a skipped step, causes no other to be removed.
        """
        step, base, terms = state.step, self.base, Terms(self._retention.keep, is_sound, only_best)
        best = self.best.step if self.job.spec.checkpoint.best else None
        check = self.folder.hold.check if self.folder else lambda: None
        if step > self.saved:
            if base and base.kept and not self.saved:
                kept = _only(state.params, set(base.kept).__contains__)
                self._saver.save(State(kept, {}, 0, {}, state.seed), self.history.frozen_at(base.folder), check=check)
            frozen = {*base.taken, *base.kept} if base else set()
            self._saver.save(
                replace(state, params=_only(state.params, lambda path: path not in frozen)),
                self.history.at(step),
                self._record() | {"rows": rows, "tokens": tokens, "sound": is_sound, "only_best": only_best},
                background=background,
                check=check,
                before_commit=self._commit,
                after_commit=lambda: self._retention.prune(step, terms, best),
            )
            self.saved = step
        self._saver.wait(block=not background)

    def wait(self, block: bool = True) -> None:
        """Waits for a background save if `block` is set, and raises the error of one that has failed."""
        self._saver.wait(block)

    def _record(self) -> RunRecord:
        job, architecture = self.job, self.job.architecture
        return {
            "spec": job.spec.model_dump(exclude_none=True),
            "identity": job.identity,
            "model": describe(architecture.config),
            "lora": asdict(architecture.lora) if architecture.lora else None,
            "base": asdict(self.base) if self.base else None,
            "tokenizer": job.tokenizer_name,
            "tokenizer_copy": self._tokenizer_copy,
            "chat": job.data.is_chat,
            "template": architecture.origin.template,
            "hints": job.hints,
            "first_batch": job.pace.first_batch,
            "weights": self.weights,
            "best": self.best.record,
            "reference": self.reference,
        }

    @cached_property
    def _tokenizer_copy(self) -> str | None:
        """The name of the run's own copy of the tokenizer, or None if it needs no copy.

        It is also None if the hub cannot be reached for an optional file, since that must not fail the checkpoint.
        """
        tokenizer = self.job.architecture.origin.tokenizer
        with suppress(UserError):
            if self.job.tokenizer_name not in (None, BYTES):
                return xxh3_64_hexdigest(
                    repr((tokenizer.fingerprint, tokenizer.template, dict(tokenizer.named_tokens))).encode()
                )
        return None

    def _commit(self) -> None:
        assert self.folder is not None
        self.folder.flush()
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


def _only(params: tree.Tree, is_wanted: Callable[[str], bool]) -> tree.Tree:
    return tree.map_with_path(lambda path, x: x if is_wanted(path) else None, params)
