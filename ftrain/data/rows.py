"""Rows of tokens by number, and batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ftrain.core import keys
from ftrain.core.model import IGNORED
from ftrain.data.stream import Stream


class Rows(Protocol):
    @property
    def count(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...

    def read(self, numbers: Sequence[int]) -> Tensor:
        """[rows, seq_len + 1] tokens, with -100 wherever the data has ended."""


@dataclass(frozen=True)
class StreamRows:
    """Row i is tokens i * seq_len to (i + 1) * seq_len, both included."""

    stream: Stream
    seq_len: int
    keep_tail: bool = False

    @property
    def count(self) -> int:
        whole, tail = divmod(max(0, len(self.stream) - 1), self.seq_len)
        return whole + (self.keep_tail and tail > 0)

    @property
    def fingerprint(self) -> str:
        return self.stream.survey[0]

    def read(self, numbers: Sequence[int]) -> Tensor:
        rows = np.full((len(numbers), self.seq_len + 1), IGNORED, np.int64)
        for row, number in zip(rows, numbers, strict=True):
            tokens = self.stream.read(number * self.seq_len, (number + 1) * self.seq_len + 1)
            row[: len(tokens)] = tokens
        return torch.from_numpy(rows)


@dataclass(frozen=True)
class RandomRows:
    seed: int
    vocab: int
    seq_len: int
    count: int
    fingerprint: str = "random"

    def read(self, numbers: Sequence[int]) -> Tensor:
        rows = torch.tensor(numbers)[:, None]
        tokens = keys.fold(keys.fold(keys.key(self.seed), rows), torch.arange(self.seq_len + 1)) % self.vocab
        return tokens.masked_fill(rows >= self.count, IGNORED)


def as_batch(rows: Tensor) -> dict[str, Tensor]:
    return {"tokens": rows[:, :-1].clamp(min=0), "targets": rows[:, 1:]}
