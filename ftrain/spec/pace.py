"""Budgets and schedules go by the rows that a run has consumed, whatever its batch has been."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Pace:
    """A run at `batch` rows a step, whose schedule counts in steps of the `first_batch` that it began with."""

    batch: int
    first_batch: int
    surplus: int = 0
    """The rows consumed, less what its steps would have taken at this batch."""

    @staticmethod
    def resumed(batch: int, step: int, run: Mapping[str, Any]) -> "Pace":
        """`run` is the record of the checkpoint at `step`."""
        return Pace(batch, run.get("first_batch") or round(run["rows"] / step), run["rows"] - step * batch)

    def steps(self, rows: float) -> int:
        """The step at which so many rows will have been consumed."""
        return math.ceil((rows - self.surplus) / self.batch)

    def schedule_steps(self, rows: float) -> int:
        return math.ceil(rows / self.first_batch)

    def clock(self, count: Tensor) -> Tensor:
        """Where the schedule stands after `count` updates."""
        is_plain = self.batch == self.first_batch and not self.surplus
        return count if is_plain else (count.double() * self.batch + self.surplus) / self.first_batch
