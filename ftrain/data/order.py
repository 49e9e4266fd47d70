"""The order of a run's rows. It is a function of the seed and the position, so resuming needs only the position."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from ftrain.core import keys

_ROUNDS = 6


def row_number(position: int, count: int, seed: int, shuffle: bool) -> int:
    """Returns the number of the row at `position` in a run.

    Each epoch of `count` positions visits every row once. With `shuffle`, each epoch has its own order.
    """
    epoch, index = divmod(position, count)
    return _permuted(index, count, _epoch_key(seed, epoch)) if shuffle else index


@lru_cache(maxsize=64)
def _epoch_key(seed: int, epoch: int) -> int:
    return keys.seed_of(seed, "epoch", epoch)


def interleaved(position: int, turns: Sequence[Fraction]) -> tuple[int, int]:
    """Returns which part of a mixture supplies `position`, and how many earlier positions that part has supplied.

    Part i takes the fraction `turns[i]` of the positions that the parts before it leave, evenly spaced.
    """
    for part, turn in enumerate(turns[:-1]):
        before, after = (each * turn.numerator // turn.denominator for each in (position, position + 1))
        if after > before:
            return part, before
        position -= before
    return len(turns) - 1, position


def position_of(part: int, index: int, turns: Sequence[Fraction]) -> int:
    """Returns the position at which `part` supplies its row number `index`: the inverse of `interleaved`."""
    position = -(-(index + 1) // turns[part]) - 1
    for turn in reversed(turns[:part]):
        position = position // (1 - turn)
    return position


def scattered(count: int) -> np.ndarray:
    """Returns `count` pseudo-random numbers that are the same in every run, whatever its seed."""
    return keys.fold(keys.key("held out"), torch.arange(count)).numpy()


def _permuted(index: int, count: int, key: int) -> int:
    """Returns where `index` goes in a pseudo-random permutation of range(count).

    A Feistel network permutes a range whose size is a power of four. Applying it until the result is below `count`
    (cycle walking) permutes the smaller range.
    """
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round in range(_ROUNDS):
            left, right = right, left ^ (xxh3_64_intdigest(b"%d %d %d" % (key, round, right)) & mask)
        index = left << half | right
        if index < count:
            return index
