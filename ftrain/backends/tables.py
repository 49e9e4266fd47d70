"""What the host works out from a microbatch, because a device could tell it only by making the host wait.

A table has a fixed shape, and a count of the entries that are in use. The count stays on the host, where our
operators read it, so no graph is compiled again when it changes. Any larger count gives the same result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftrain.core.model import IGNORED


class Table(ABC):
    """A kind of table that the host computes from one tensor of a microbatch, for a kernel to read."""

    dtype: ClassVar[torch.dtype]
    reads_whole_rows: ClassVar[bool]
    """Whether the table is made from all of a row's positions, and not only from this cp rank's."""

    @abstractmethod
    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the table's shape, given the shape of the microbatch's tensor."""

    @abstractmethod
    def fill(self, table: np.ndarray, values: np.ndarray) -> int | None:
        """Fills `table`, and returns its count rounded up to one of a few values, or None if `values` do not fit."""


class Listed(NamedTuple):
    """A table as a graph's inputs: its entries on the device, and its count."""

    entries: Tensor
    used: Tensor
    """The number of entries in use, as a tensor on the host."""


Lister = Callable[[Table], Listed | None]
"""A function that requests a table of one tensor. It returns None if the host does not have that tensor."""


@dataclass(frozen=True)
class RowsWithLoss(Table):
    """A table of the indices of all tokens, in which those that have a target come first."""

    dtype: ClassVar = torch.int64
    reads_whole_rows: ClassVar = False

    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return (prod(values),)

    def fill(self, table: np.ndarray, values: np.ndarray) -> int:
        is_ignored = values.ravel() == IGNORED
        table[:] = np.argsort(is_ignored, kind="stable")
        # Each count needs its own CUDA graph, so counts go in eighths of the table, rounded to a product's tiles.
        unit = 128 * -(-len(table) // (8 * 128))
        return min(len(table), unit * max(1, -(-(len(table) - int(is_ignored.sum())) // unit)))
