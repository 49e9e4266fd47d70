"""Arrays and files read as one sequence of tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import xxhash

from ftrain.data.tokens import TokenFile

_SAMPLE, _SAMPLES = 1 << 16, 1 << 10


class Stream:
    """One sequence of tokens, made of arrays and token files laid end to end."""

    def __init__(self, parts: Sequence[np.ndarray | TokenFile], notes: Sequence[str] = ()) -> None:
        self.notes = notes
        self._parts = [part for part in parts if len(part)]
        self._starts = [0, *accumulate(map(len, self._parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def split(self, share: float) -> tuple["Stream", "Stream"]:
        """Returns the stream without its last `share` of tokens, and that share."""
        cut = len(self) - round(len(self) * share)
        return Stream(self._between(0, cut)), Stream(self._between(cut, len(self)))

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self._between(start, stop)], dtype=np.int64, casting="unsafe")

    @property
    def largest(self) -> int:
        """The largest token id that `survey` found."""
        return self.survey[1]

    @cached_property
    def survey(self) -> tuple[str, int]:
        """The stream's fingerprint and largest id. Past 67 million tokens, both come from evenly spaced samples."""
        digest, largest = xxhash.xxh3_64(str(len(self)).encode()), 0
        for start in range(0, len(self), max(_SAMPLE, len(self) // _SAMPLES)):
            sample = self.read(start, start + _SAMPLE)
            digest.update(sample.data)
            largest = max(largest, int(sample.max()))
        return digest.hexdigest(), largest

    def _between(self, start: int, stop: int) -> list[np.ndarray | TokenFile]:
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop)
        pairs = zip(self._parts[first:last], self._starts[first:last], strict=False)
        return [part[max(0, start - offset) : stop - offset] for part, offset in pairs]
