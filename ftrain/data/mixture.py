"""Builds batches from the rows of one source or several. Each batch is a function of the seed and a position."""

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
    """The rows of one or more sources, interleaved by weight."""

    parts: Sequence[Rows]
    seq_len: int
    weights: Sequence[float] | None = None
    """Each part's relative share of the tokens. With None, each part is taken in proportion to its size."""

    @cached_property
    def shares(self) -> list[Fraction]:
        """Each part's share of the rows. A part whose rows are half empty needs twice as many for its weight."""
        weights = self.weights or [part.tokens for part in self.parts]
        rows = [Fraction(weight) * part.count / part.tokens for weight, part in zip(weights, self.parts, strict=True)]
        return [each / sum(rows) for each in rows]

    @cached_property
    def count(self) -> int:
        """The number of rows in an epoch: as many as it takes to pass through every part."""
        last = (position_of(number, part.count - 1, self._turns) for number, part in enumerate(self.parts))
        return max(last) + 1

    @cached_property
    def tokens_a_row(self) -> float:
        """The mean number of tokens in a row, not counting padding."""
        return float(sum(share * part.tokens / part.count for part, share in zip(self.parts, self.shares, strict=True)))

    @property
    def fingerprint(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].fingerprint
        return " ".join(f"{part.fingerprint}*{share}" for part, share in zip(self.parts, self.shares, strict=True))

    def batch(self, positions: range, seed: int, shuffle: bool) -> Batch:
        """Returns the batch of the rows at these positions of a run."""
        return self.filled(self.rows_at(positions, seed, shuffle), len(positions))

    def rows_at(self, positions: range, seed: int, shuffle: bool) -> Iterator[tuple[int, int]]:
        """Yields the part, and the row of that part, at each of these positions of a run."""
        places = (interleaved(position, self._turns) for position in positions)
        seeds = [seed, *(seed_of(seed, "part", number) for number in range(1, len(self.parts)))]
        return ((part, row_number(at, self.parts[part].count, seeds[part], shuffle)) for part, at in places)

    def rows(self, limit: int | None = None) -> Iterator[tuple[int, int]]:
        """Yields the part and the number of each row once, or of the first `limit`."""
        return islice(((number, row) for number, part in enumerate(self.parts) for row in range(part.count)), limit)

    def once(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        """Yields batches that hold each row once, or only the first `limit`. Empty rows fill up the last batch."""
        rows = self.rows(limit)
        while some := list(islice(rows, size)):
            yield self.filled(some, size)

    @cached_property
    def _turns(self) -> list[Fraction]:
        return [share / sum(self.shares[number:]) for number, share in enumerate(self.shares)]

    def filled(self, rows: Iterable[tuple[int, int]], size: int) -> Batch:
        """Returns a batch of `size` rows that begins with these, each given by its part and its number."""
        examples = [part for part in self.parts if isinstance(part, ExampleRows)]
        more = {name: padding for part in examples for name, padding in part.more.items()}
        arrays = {
            name: np.full((size, self.seq_len), padding, np.float32 if isinstance(padding, float) else np.int64)
            for name, padding in {"tokens": 0, "targets": IGNORED, "documents": PADDING, **more}.items()
        }
        for index, (part, number) in enumerate(rows):
            own = {name: array[index] for name, array in arrays.items()}
            self.parts[part].fill(Row(own["tokens"], own["targets"], own["documents"], own), number)
        # A stream's row is one document, and attention is fastest when it is told of none.
        return {name: torch.from_numpy(array) for name, array in arrays.items() if examples or name != "documents"}


def real_tokens(batch: Batch) -> int:
    """Returns the number of input tokens in a training batch that are not padding."""
    return (
        int(np.count_nonzero(batch["documents"].numpy() != PADDING))
        if "documents" in batch
        else batch["tokens"].numel()
    )
