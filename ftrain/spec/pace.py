"""Measures a run's length and schedule in rows consumed, so that a resumed run may change its batch size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Pace:
    """The conversion between rows and steps, for a run that now takes `batch` rows a step.

    Its learning-rate schedule counts in steps of `first_batch` rows, the batch size that the run began with.
    """

    batch: int
    first_batch: int
    surplus: int = 0
    """The rows consumed so far, minus the rows that as many steps would have consumed at `batch`."""

    @staticmethod
    def resumed(batch: int, step: int, run: Mapping[str, Any]) -> "Pace":
        """Returns the pace of a run that resumes from the checkpoint at `step`, whose record is `run`."""
        return Pace(batch, run.get("first_batch") or round(run["rows"] / step), run["rows"] - step * batch)

    def steps(self, rows: float) -> int:
        """Returns the step at which `rows` rows will have been consumed."""
        return math.ceil((rows - self.surplus) / self.batch)

    def schedule_steps(self, rows: float) -> int:
        """Returns the length of a schedule over `rows` rows, in steps of the first batch size."""
        return math.ceil(rows / self.first_batch)

    def clock(self, count: Tensor) -> Tensor:
        """Returns the position in the schedule after `count` updates, in steps of the first batch size."""
        is_plain = self.batch == self.first_batch and not self.surplus
        return count if is_plain else (count.double() * self.batch + self.surplus) / self.first_batch
