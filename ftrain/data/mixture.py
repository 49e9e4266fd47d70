"""Batches from one source's rows or several's, each a function of the seed and a position."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ftrain.core.keys import seed_of
from ftrain.core.model import IGNORED
from ftrain.data.order import interleaved, position_of, row_number
from ftrain.data.rows import PADDING, ExampleRows, Row, Rows

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Mixture:
    parts: Sequence[Rows]
    seq_len: int
    weights: Sequence[float] | None = None
    """Shares of the tokens. None takes each part in proportion to its size."""

    @cached_property
    def shares(self) -> list[Fraction]:
        """Of the rows: a part whose rows are half empty needs twice as many."""
        weights = self.weights or [part.tokens for part in self.parts]
        rows = [Fraction(weight) * part.count / part.tokens for weight, part in zip(weights, self.parts, strict=True)]
        return [each / sum(rows) for each in rows]

    @cached_property
    def count(self) -> int:
        """The rows of an epoch: as many as it takes to pass through every part."""
        last = (position_of(number, part.count - 1, self._turns) for number, part in enumerate(self.parts))
        return max(last) + 1

    @cached_property
    def tokens_a_row(self) -> float:
        return float(sum(share * part.tokens / part.count for part, share in zip(self.parts, self.shares, strict=True)))

    @property
    def fingerprint(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].fingerprint
        return " ".join(f"{part.fingerprint}*{share}" for part, share in zip(self.parts, self.shares, strict=True))

    def batch(self, positions: range, seed: int, shuffle: bool) -> Batch:
        places = (interleaved(position, self._turns) for position in positions)
        seeds = [seed, *(seed_of(seed, "part", number) for number in range(1, len(self.parts)))]
        rows = ((part, row_number(at, self.parts[part].count, seeds[part], shuffle)) for part, at in places)
        return self._filled(rows, len(positions))

    def once(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        """Each row once, or the first `limit`. The last batch ends in empty rows."""
        rows = islice(((number, row) for number, part in enumerate(self.parts) for row in range(part.count)), limit)
        while some := list(islice(rows, size)):
            yield self._filled(some, size)

    @cached_property
    def _turns(self) -> list[Fraction]:
        return [share / sum(self.shares[number:]) for number, share in enumerate(self.shares)]

    def _filled(self, rows: Iterable[tuple[int, int]], size: int) -> Batch:
        arrays = [np.full((size, self.seq_len), value, np.int64) for value in (0, IGNORED, PADDING, 0)]
        for index, (part, number) in enumerate(rows):
            self.parts[part].fill(Row(*(array[index] for array in arrays)), number)
        # A stream's row is one document, and attention is fastest when it is told of none.
        used = max(3 + bool(len(part.examples.types)) if isinstance(part, ExampleRows) else 2 for part in self.parts)
        return {name: torch.from_numpy(array) for name, array in zip(Row._fields[:used], arrays, strict=False)}


def real_tokens(batch: Batch) -> int:
    """The inputs of a training batch that are no padding."""
    return (
        int(np.count_nonzero(batch["documents"].numpy() != PADDING))
        if "documents" in batch
        else batch["tokens"].numel()
    )
