"""`ft.from_spec`: a spec's model, optimizer, layout and data, for a loop of your own."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.data.mixture import Batch
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.spec.loading import load_spec
from ftrain.spec.reference import Reference
from ftrain.spec.resolving import resolve


class Recipe:
    """A spec's model, step and data. Looping `step` over `batches()` from `init()` trains as `ftrain run` does."""

    def __init__(self, job: Job, donate: bool) -> None:
        self._job = job
        self.step: Step = job.make_step(donate)
        self.model, self.mesh, self.tokenizer = job.plan.model, job.plan.mesh, job.architecture.origin.tokenizer

    def init(self) -> State:
        """Makes the first state, from the spec's seed and starting weights."""
        if start := self._job.spec.checkpoint.start:
            raise UserError(f"checkpoint.start is for `ftrain run`. Remove it, and use ft.load({start!r}, like=state).")
        return self._job.first_state(self.step)

    def batches(self, step: int = 0) -> Iterator[Batch]:
        """Yields the training batches that come after `step` steps, to the run's end."""
        self._complete_reference(range(*map(self._job.pace.rows_at, (step, self._job.last_step))))
        return map(self._job.train_batch, range(step, self._job.last_step))

    def valid_batches(self) -> Iterator[Batch]:
        """Yields one pass over the validation data, or raises if the spec has none."""
        if self._job.data.valid is None:
            raise UserError("The spec has no data.valid. Set it to a source, or to a share such as 0.01.")
        self._complete_reference(None)
        return self._job.valid_batches()

    def _complete_reference(self, positions: range | None) -> None:
        if missing := (reference := Reference(self._job, self.step)).missing(positions):
            deque(reference.compute(self._job.starting_weights(self.step), missing), 0)


def from_spec(spec: str | Path, *overrides: str, donate: bool = False) -> Recipe:
    """Builds a spec's model, optimizer, layout and data, for a loop of your own. It writes no run folder.

    Args:
        spec: A TOML file.
        *overrides: As on the command line, such as "mesh.tp=2".
        donate: As in `ft.compile`.

    Returns:
        An object with `init()`, `step`, `batches()`, `valid_batches()`, `model`, `mesh` and `tokenizer`.
    """
    return Recipe(resolve(load_spec(spec, overrides)), donate)
