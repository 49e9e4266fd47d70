"""Decides which of a run's older checkpoints to delete, and deletes them."""

import math
from contextlib import suppress
from typing import NamedTuple

from ftrain.checkpoint import storage
from ftrain.checkpoint.history import History
from ftrain.checkpoint.manifest import NAME, is_shard, read_manifest
from ftrain.core.errors import UserError


class Terms(NamedTuple):
    """The conditions under which a checkpoint was saved."""

    keep: int
    is_sound: bool
    """Whether it was saved normally. One saved after a skipped step or a failure never displaces another."""
    only_best: bool = False
    """Whether it was saved only for its validation loss. It then lasts while it is the best, and displaces none."""


class Retention:
    """The policy that keeps a run's newest `keep` checkpoints, or all of them if `keep` is 0."""

    def __init__(self, history: History, keep: int, overrules: bool) -> None:
        """Creates the policy. Without `overrules`, the `keep` that a checkpoint was saved under protects it too."""
        self.history, self.keep, self.overrules = history, keep, overrules
        self._terms: dict[int, Terms | None] = {}

    def prune(self, newest: int, terms: Terms, best: int | None) -> None:
        """Deletes the checkpoints that are no longer needed. Call it once step `newest` is committed."""
        self._terms[newest], newer = terms, 0
        if not terms.is_sound:
            return
        for step in reversed([step for step in self.history.committed() if step <= newest]):
            if (own := self._terms_of(step)) is None:
                continue
            keep = (self.keep or math.inf) if self.overrules else max(self.keep or math.inf, own.keep or math.inf)
            if not own.only_best and newer < keep:
                newer += own.is_sound
            elif step not in (best, newest):
                self._remove(step)

    def _terms_of(self, step: int) -> Terms | None:
        """Returns a checkpoint's terms, or None if it must stay: it is a link, or not readable as a run's."""
        if step not in self._terms:
            self._terms[step], folder = None, self.history.at(step)
            with suppress(UserError, KeyError):
                if not (storage.is_local(folder) and folder.is_symlink()):
                    run = read_manifest(folder).run
                    self._terms[step] = Terms(
                        run["spec"]["checkpoint"]["keep"], run.get("sound", True), run.get("only_best", False)
                    )
        return self._terms[step]

    def _remove(self, step: int) -> None:
        folder = self.history.at(step)
        # The manifest goes last, so that the next pruning finishes one that was cut short.
        for file in [*filter(is_shard, storage.children(folder)), folder / NAME]:
            file.unlink()
        storage.remove_if_empty(folder)
