"""The rows of a batch, addressed by number: cut from a stream, packed from examples, or random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ftrain.core import keys
from ftrain.core.model import IGNORED
from ftrain.data.examples import Examples
from ftrain.data.packing import pack
from ftrain.data.stream import Stream

PADDING = -1
"""The document id of the padding at the end of a row."""


class Row(NamedTuple):
    """Writable views of one row of a batch's arrays, which start out as padding."""

    tokens: np.ndarray
    targets: np.ndarray
    documents: np.ndarray
    more: Mapping[str, np.ndarray]
    """The arrays that only some sources have, by name."""

    def put(self, at: int, tokens: np.ndarray, targets: np.ndarray, document: int = 0) -> None:
        part = slice(at, at + len(targets))
        self.tokens[part], self.targets[part], self.documents[part] = tokens, targets, document


class Rows(Protocol):
    """A source's data as `count` rows, of which `fill` writes any one into a batch."""

    @property
    def count(self) -> int: ...

    @property
    def tokens(self) -> int:
        """The number of tokens in all the rows, not counting padding."""

    @property
    def fingerprint(self) -> str: ...

    def fill(self, row: Row, number: int) -> None: ...


@dataclass(frozen=True)
class StreamRows:
    """Rows cut from a stream. Row i covers tokens i * seq_len to (i + 1) * seq_len, both included."""

    stream: Stream
    seq_len: int
    keep_tail: bool = False

    @property
    def count(self) -> int:
        whole, tail = divmod(max(0, len(self.stream) - 1), self.seq_len)
        return whole + (self.keep_tail and tail > 0)

    @property
    def tokens(self) -> int:
        return min(self.count * self.seq_len, len(self.stream) - 1)

    @property
    def fingerprint(self) -> str:
        return self.stream.survey[0]

    def fill(self, row: Row, number: int) -> None:
        ids = self.stream.read(number * self.seq_len, (number + 1) * self.seq_len + 1)
        row.put(0, ids[:-1], ids[1:])


@dataclass(frozen=True)
class RandomRows:
    """Rows of random token ids, each determined by the seed and the row's number."""

    seed: int
    vocab: int
    seq_len: int
    count: int
    fingerprint: str = "random"

    @property
    def tokens(self) -> int:
        return self.count * self.seq_len

    def fill(self, row: Row, number: int) -> None:
        ids = (keys.fold(keys.fold(keys.key(self.seed), number), torch.arange(self.seq_len + 1)) % self.vocab).numpy()
        row.put(0, ids[:-1], ids[1:])


@dataclass(frozen=True)
class ExampleRows:
    """Rows of examples: one in each row, or as many as fit if `packed`."""

    examples: Examples
    seq_len: int
    packed: bool
    keep_order: bool
    class_numbers: Sequence[int] | None = None
    """The model's class number for each of the examples' classes, or None for a language model."""

    @property
    def count(self) -> int:
        return len(self._rows[1]) - 1

    @property
    def tokens(self) -> int:
        return int(self._lengths.sum())

    @property
    def fingerprint(self) -> str:
        return self.examples.fingerprint

    @property
    def more(self) -> dict[str, int | float]:
        """The further arrays of its batches, each with the value of its padding."""
        return {"types": 0} if len(self.examples.types) else {}

    def members(self, number: int) -> Sequence[int] | np.ndarray:
        """Returns the numbers of the pieces in one row."""
        members, starts = self._rows
        return members[starts[number] : starts[number + 1]]

    @property
    def overlong(self) -> int:
        """The number of examples that are longer than a row."""
        return int((self.examples.spans[:, 1] - self.examples.spans[:, 0] > self.seq_len).sum())

    @cached_property
    def unanswered(self) -> int:
        """The number of examples that are left out because no reply begins within their first `seq_len` tokens."""
        return len(self.examples) - len(self._answered)

    def fill(self, row: Row, number: int) -> None:
        at = 0
        for document, member in enumerate(self.members(number)):
            start, stop = self._pieces[member]
            places = np.arange(start, stop) if stop - start <= self.seq_len else self._shortened(start, stop)
            targets = self.examples.targets[places]
            if self.class_numbers is not None:
                targets[targets != IGNORED] = self.class_numbers[targets.max()]
            row.put(at, self.examples.tokens[places], targets, document)
            if len(self.examples.types):
                row.more["types"][at : at + len(places)] = self.examples.types[places]
            at += len(places)

    def _shortened(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions to keep of a classification example that is longer than a row.

        Each text keeps its start and its closing token, and the longer text of a pair is truncated first.
        """
        middle = stop - int(self.examples.types[start:stop].sum())
        first = min(middle - start, max(self.seq_len - (stop - middle), -(-self.seq_len // 2)))
        texts = (start, middle, first), (middle, stop, self.seq_len - first)
        positions: list[int] = []
        for text_start, text_stop, kept in texts:
            if kept:
                positions += [*range(text_start, text_start + kept - 1), text_stop - 1]
        return np.array(positions)

    @cached_property
    def _answered(self) -> np.ndarray:
        spans, targets = self.examples.spans, self.examples.targets
        overlong = np.flatnonzero((spans[:, 1] - spans[:, 0] > self.seq_len) & (self.class_numbers is None))
        lost = [n for n in overlong if (targets[spans[n, 0] : spans[n, 0] + self.seq_len] == IGNORED).all()]
        return np.delete(spans, lost, 0) if lost else spans

    @cached_property
    def _pieces(self) -> np.ndarray:
        """The [start, stop] of each piece that goes into a row.

        An overlong example keeps only its start, unless every token of it is learned: then it is cut into several
        pieces. Classification examples stay whole here, and `_shortened` truncates them.
        """
        start, stop, targets = self._answered.T
        if self.class_numbers is not None:
            return self._answered[:, :2]
        truncated = stop.clip(max=start + self.seq_len)
        stop = np.where(targets == stop - start, stop, truncated)
        parts = -((start - stop) // self.seq_len)
        behind = np.repeat(parts.cumsum(), parts) - 1 - np.arange(parts.sum())
        stops = np.repeat(stop, parts) - behind * self.seq_len
        starts = (stops - self.seq_len).clip(min=start.repeat(parts))
        return np.stack([starts, stops], 1)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return (self._pieces[:, 1] - self._pieces[:, 0]).clip(max=self.seq_len)

    @cached_property
    def _rows(self) -> tuple[Sequence[int] | np.ndarray, Sequence[int] | np.ndarray]:
        if self.packed and len(self._lengths):
            return pack(self._lengths, self.seq_len, self.keep_order)
        return range(len(self._lengths)), range(len(self._lengths) + 1)
