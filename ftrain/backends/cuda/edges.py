"""The tables that tell FlashAttention's variable-length kernel which queries go with which keys."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch

from ftrain.backends.tables import Table

# The kernel's grid has room for 65,535 documents.
_MOST_DOCUMENTS, _FEWEST_DOCUMENTS = 1 << 15, 8


@dataclass(frozen=True)
class DocumentEdges(Table):
    """A table, [2, documents + 1], of where each document starts among all rows' `queries`, and among their `keys`.

    A document may have no queries or no keys there. Empty documents pad the table.
    """

    dtype: ClassVar = torch.int32
    reads_whole_rows: ClassVar = True

    queries: range
    keys: range

    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        # Each microbatch's table then starts at an aligned address.
        return 2, min(1 << (values[0] * values[1]).bit_length(), _MOST_DOCUMENTS) + 2

    def fill(self, table: np.ndarray, values: np.ndarray) -> int | None:
        is_first = np.ones(values.shape, bool)
        is_first[:, 1:] = values[:, 1:] != values[:, :-1]
        rows, places = np.nonzero(is_first)
        documents = set(zip(rows.tolist(), values[is_first].tolist(), strict=True))
        # Edges cannot tell of a document whose number comes back later in its row.
        if len(rows) > min(len(documents), _MOST_DOCUMENTS):
            return None
        for edges, span in zip(table, (self.queries, self.keys), strict=True):
            edges[: len(rows)] = rows * len(span) + places.clip(span.start, span.stop) - span.start
            edges[len(rows) :] = len(values) * len(span)
        return _rounded(len(rows), table)


@dataclass(frozen=True)
class BranchEdges(Table):
    """The same edges for rows whose texts share a beginning, made from their `ends`.

    To the kernel, each branch is a document of its own, whose keys are a copy of the shared beginning and then its own.
    A row has room for twice its keys, and one more document, with no queries, takes what is left of that.
    """

    dtype: ClassVar = torch.int32
    reads_whole_rows: ClassVar = True
    queries: range

    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return 2, min(1 << (values[0] * (values[1] + 1)).bit_length(), _MOST_DOCUMENTS) + 2

    def fill(self, table: np.ndarray, values: np.ndarray) -> int | None:
        sizes: list[tuple[int, int]] = []
        for ends in values:
            if (branches := _branches(ends, self.queries)) is None:
                return None
            sizes += [(queries, len(keys)) for queries, keys in branches]
        if len(sizes) > table.shape[1] - 2:
            return None
        table[:, 0], table[:, 1 : len(sizes) + 1] = 0, np.cumsum(sizes, 0).T
        table[:, len(sizes) + 1 :] = table[:, len(sizes), None]
        return _rounded(len(sizes), table)


@dataclass(frozen=True)
class BranchKeys(Table):
    """For each row, where the keys that `BranchEdges` describes come from, among all rows' keys."""

    dtype: ClassVar = torch.int64
    reads_whole_rows: ClassVar = True
    queries: range

    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return values[0], 2 * self.queries.stop

    def fill(self, table: np.ndarray, values: np.ndarray) -> int | None:
        for row, ends in enumerate(values):
            if (branches := _branches(ends, self.queries)) is None:
                return None
            table[row] = row * len(ends) + np.concatenate([keys for _, keys in branches])
        return 0


def _branches(ends: np.ndarray, queries: range) -> list[tuple[int, np.ndarray]] | None:
    """Returns each branch's number of `queries` and the places of its keys; or None if they take too much room."""
    places = np.arange(len(ends))
    cuts = np.unique(np.clip([queries.start, *np.maximum(ends, places + 1), queries.stop], queries.start, queries.stop))
    found = [
        (stop - start, np.concatenate([np.flatnonzero(ends[:start] > start), places[start:stop]]))
        for start, stop in pairwise(cuts.tolist())
    ]
    left = 2 * queries.stop - sum(len(keys) for _, keys in found)
    return [*found, (0, np.arange(left) % len(ends))] if left >= 0 else None


def _rounded(documents: int, table: np.ndarray) -> int:
    return min(max(_FEWEST_DOCUMENTS, 1 << (documents - 1).bit_length()), table.shape[1] - 2)
