"""Follows a run's validation loss, for the best checkpoint and for stopping early."""

import math

from ftrain.checkpoint.record import Best
from ftrain.spec.job import Job


class BestSoFar:
    """The lowest validation loss so far, and its age. The starting weights do not count, being no checkpoint."""

    def __init__(self, job: Job, stored: Best | None) -> None:
        """`stored` is what the checkpoint that the run resumes from knew."""
        spec, self.patience = job.spec, job.spec.eval.patience
        own = f" {spec.objective.settings}" if spec.objective else ""
        self._data = f"{job.data.valid and job.data.valid.fingerprint} {spec.eval.rows} {spec.dpo}{own}"
        self.record = stored if stored and stored["data"] == self._data else None

    def note(self, step: int, loss: float | None) -> None:
        """Takes the result of a validation."""
        if not step or loss is None:
            return
        if loss < (self.record["loss"] if self.record else math.inf):
            self.record = Best(step=step, loss=loss, since=0, data=self._data)
        elif self.record:
            self.record = self.record | {"since": self.record["since"] + 1}

    @property
    def step(self) -> int | None:
        return self.record["step"] if self.record else None

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.patience and self.record and self.record["since"] >= self.patience)
