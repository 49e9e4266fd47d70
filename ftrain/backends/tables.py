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
    dtype: ClassVar[torch.dtype]
    reads_whole_rows: ClassVar[bool]
    """Whether it is made from all positions, and not only from this cp rank's."""

    @abstractmethod
    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        """The table's, for a microbatch's tensor of this shape."""

    @abstractmethod
    def fill(self, table: np.ndarray, values: np.ndarray) -> int | None:
        """Returns the count, rounded up to one of a few; or None if no such table can describe `values`."""


class Listed(NamedTuple):
    """A table as a graph gets it."""

    entries: Tensor
    used: Tensor
    """The count, on the host."""


Lister = Callable[[Table], Listed | None]
"""Asks for a table of one tensor. It gives None if the host does not have that tensor."""


@dataclass(frozen=True)
class RowsWithLoss(Table):
    """The numbers of all tokens, those that have a target first."""

    dtype: ClassVar = torch.int64
    reads_whole_rows: ClassVar = False

    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return (prod(values),)

    def fill(self, table: np.ndarray, values: np.ndarray) -> int:
        is_ignored = values.ravel() == IGNORED
        table[:] = np.argsort(is_ignored, kind="stable")
        # Each count is a CUDA graph of its own, so they are eighths, in whole tiles of a product.
        unit = 128 * -(-len(table) // (8 * 128))
        return min(len(table), unit * max(1, -(-(len(table) - int(is_ignored.sum())) // unit)))
