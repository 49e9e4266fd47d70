"""Converts between steps and rows, so that a run's batch may follow a ramp, or change when the run is resumed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Pace:
    """How many rows each step of a run takes.

    A schedule over tokens or epochs counts in steps of `first_batch` rows, the batch size that the run began with.
    """

    ramp: tuple[tuple[int, int], ...]
    """After so many steps, so many rows."""
    first_batch: int
    surplus: int = 0
    """The rows consumed so far, minus those that as many steps would have consumed on this ramp."""

    @staticmethod
    def constant(batch: int) -> "Pace":
        return Pace(((0, batch),), batch)

    def resumed(self, step: int, run: Mapping[str, Any]) -> "Pace":
        """Returns this pace for a run that goes on from the checkpoint at `step`, whose record is `run`."""
        first = run.get("first_batch") or round(run["rows"] / step)
        return replace(self, first_batch=first, surplus=self.surplus + run["rows"] - self.rows_at(step))

    @property
    def batch(self) -> int:
        """The most rows in a step."""
        return max(rows for _, rows in self.ramp)

    @property
    def unit(self) -> int:
        """The most data ranks among which every batch can be shared."""
        return math.gcd(*(rows for _, rows in self.ramp))

    def batch_at(self, step: int) -> int:
        """Returns the rows of the step that follows `step` steps."""
        return self.rows_at(step + 1) - self.rows_at(step)

    def rows_at(self, step: int) -> int:
        """Returns the rows that `step` steps have consumed."""
        return self.surplus + sum(more * max(0, step - start) for start, more in self._changes())

    def steps(self, rows: float) -> int:
        """Returns the step at which `rows` rows will have been consumed."""
        start, batch = next((each for each in self.ramp[::-1] if self.rows_at(each[0]) <= rows), self.ramp[0])
        return start + math.ceil((rows - self.rows_at(start)) / batch)

    def schedule_steps(self, rows: float) -> int:
        """Returns the length of a schedule over `rows` rows, in steps of the first batch size."""
        return math.ceil(rows / self.first_batch)

    def clock(self, count: Tensor) -> Tensor:
        """Returns the position in such a schedule after `count` updates."""
        if self == Pace.constant(self.first_batch):
            return count
        rows = sum(more * (count.double() - start).clamp(min=0) for start, more in self._changes())
        return (rows + self.surplus) / self.first_batch  # type: ignore[return-value]

    def _changes(self) -> Iterator[tuple[int, int]]:
        """Yields the steps at which the batch changes, and by how much."""
        before = [0, *(rows for _, rows in self.ramp)]
        return ((start, rows - earlier) for (start, rows), earlier in zip(self.ramp, before, strict=False))
