"""Sequence packing: decides which examples share a row."""

from bisect import bisect_left, insort
from pathlib import Path

import numpy as np
import xxhash

from ftrain.data.cache import cached, mapped

# Best-fit packing takes this many neighbouring examples at a time, so that time and memory grow linearly.
_WINDOW = 1 << 13


def pack(lengths: np.ndarray, room: int, keep_order: bool) -> tuple[np.ndarray, np.ndarray]:
    """Packs examples of the given lengths into rows of `room` tokens.

    Returns the examples' numbers, row after row, and the index in that array at which each row starts, followed by the
    array's length.
    """

    def packed() -> tuple[np.ndarray, np.ndarray]:
        rows = _in_order(lengths, room) if keep_order else _best_fit(lengths, room)
        return np.argsort(rows, kind="stable"), np.concatenate([[0], np.bincount(rows).cumsum()])

    def write(folder: Path) -> None:
        for name, array in zip(("members", "starts"), packed(), strict=True):
            array.astype("<i8").tofile(folder / name)

    if len(lengths) <= _WINDOW:
        return packed()
    folder = cached(("packing", xxhash.xxh3_128_hexdigest(lengths.tobytes()), room, keep_order), write)
    return mapped(folder / "members", "<i8"), mapped(folder / "starts", "<i8")


def _in_order(lengths: np.ndarray, room: int) -> np.ndarray:
    rows, row, used = np.empty(len(lengths), np.int64), 0, 0
    for number, length in enumerate(map(int, lengths)):
        row, used = (row, used + length) if used + length <= room else (row + 1, length)
        rows[number] = row
    return rows


def _best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Returns each example's row by best-fit decreasing: longest first, each into the fullest row with room for it."""
    rows, count = np.empty(len(lengths), np.int64), 0
    for start in range(0, len(lengths), _WINDOW):
        window = lengths[start : start + _WINDOW].tolist()
        free: list[tuple[int, int]] = []
        for number in sorted(range(len(window)), key=lambda number, window=window: -window[number]):  # type: ignore[misc]
            at = bisect_left(free, (window[number], 0))
            space, row = free.pop(at) if at < len(free) else (room, (count := count + 1) - 1)
            insort(free, (space - window[number], row))
            rows[start + number] = row
    return rows
