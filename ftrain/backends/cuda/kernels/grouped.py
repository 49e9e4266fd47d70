"""Grouped GEMMs on rows that are sorted by expert. The groups' ends stay on the device, so the host never waits."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ftrain.backends.cuda.kernels import OPTIONS


class Tiling(NamedTuple):
    """A program's tile of the result, and its step along the summed dimension."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int


# Each takes at most 64 KiB of shared memory before Hopper, which every GPU has.
TILINGS = {
    "matmul": Tiling(128, 128, step=64, warps=4, stages=3),
    "outer": Tiling(128, 128, step=64, warps=4, stages=3),
}


@triton.jit
def _load(at, ids, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Loads a tile whose `ids` along one dimension may pass `SIZE`. Whole tiles need no mask."""
    if SIZE % BLOCK == 0:
        return tl.load(at)
    else:
        return tl.load(at, ids < SIZE, 0.0)


@triton.jit
def _add_matmul(
    total, left, right, group_stride, inner_stride, column_stride, group, row_ids, column_ids,
    INNER: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    right += group.to(tl.int64) * group_stride
    for start in range(0, INNER, STEP):
        inner = start + tl.arange(0, STEP)
        left_at = left + row_ids[:, None] * INNER + inner[None, :]
        right_at = right + inner[:, None] * inner_stride + column_ids[None, :] * column_stride
        left_tile = _load(left_at, inner[None, :], INNER, STEP)
        right_tile = _load(right_at, inner[:, None], INNER, STEP)
        total = tl.dot(left_tile, right_tile, total)
    return total


@triton.jit
def _wrapped(ids, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Ids past the edge go round to the start, which is safe to read. What comes of them is never stored."""
    if SIZE % BLOCK == 0:
        return ids
    else:
        return ids % SIZE


@triton.jit
def grouped_matmul(
    left, right, group_stride, inner_stride, column_stride, INNER: tl.constexpr,
    left_2, right_2, group_stride_2, inner_stride_2, column_stride_2, INNER_2: tl.constexpr,
    ends, out, GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row_tile = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
    column_ids = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)

    # Each group starts a new tile, so the program counts tiles to find its group.
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    stops = tl.load(ends + groups, groups < GROUPS, 0)
    starts = tl.load(ends + groups - 1, (groups > 0) & (groups < GROUPS), 0)
    tiles = tl.cdiv(stops - starts, ROWS)
    tiles_so_far = tl.cumsum(tiles, 0)
    group = tl.sum((tiles_so_far <= row_tile).to(tl.int32), 0)
    if group >= GROUPS:
        return
    first_rows = starts + (row_tile - (tiles_so_far - tiles)) * ROWS
    row_ids = tl.sum(tl.where(groups == group, first_rows, 0), 0).to(tl.int64) + tl.arange(0, ROWS)
    stop = tl.load(ends + group)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    rows = tl.minimum(row_ids, stop - 1)
    columns = _wrapped(column_ids, WIDTH, COLUMNS)
    total = _add_matmul(
        total, left, right, group_stride, inner_stride, column_stride, group, rows, columns, INNER, STEP
    )
    if left_2 is not None:
        total = _add_matmul(
            total, left_2, right_2, group_stride_2, inner_stride_2, column_stride_2, group, rows, columns, INNER_2, STEP
        )
    is_inside = (row_ids[:, None] < stop) & (column_ids[None, :] < WIDTH)
    tl.store(out + row_ids[:, None] * WIDTH + column_ids[None, :], total.to(out.dtype.element_ty), is_inside)


@triton.jit
def grouped_outer(
    dy, x, ends, out,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERWRITES: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(1)
    row_ids = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS) * ROWS + tl.arange(0, ROWS)
    column_ids = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    start = tl.load(ends + group - 1, group > 0, 0)
    stop = tl.load(ends + group)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, STEP):
        tokens = first + tl.arange(0, STEP)[:, None].to(tl.int64)
        dy_tile = tl.load(dy + tokens * HEIGHT + row_ids[None, :], (tokens < stop) & (row_ids < HEIGHT), 0.0)
        x_tile = tl.load(x + tokens * WIDTH + column_ids[None, :], (tokens < stop) & (column_ids < WIDTH), 0.0)
        total = tl.dot(dy_tile.T, x_tile, total)

    at = out + group.to(tl.int64) * HEIGHT * WIDTH + row_ids[:, None] * WIDTH + column_ids[None, :]
    is_inside = (row_ids[:, None] < HEIGHT) & (column_ids[None, :] < WIDTH)
    if OVERWRITES:
        tl.store(at, total.to(out.dtype.element_ty), is_inside)
    else:
        tl.store(at, tl.load(at, is_inside) + total, is_inside)


def matmul(lefts: Sequence[Tensor], rights: Sequence[Tensor], ends: Tensor, out: Tensor) -> None:
    """Writes to `out` the sum of one or two grouped matmuls of [rows, inner] and [group, inner, width]."""
    tiling = TILINGS["matmul"]
    rows, width = out.shape
    pairs: list = []
    for left, right in zip(lefts, rights, strict=True):
        pairs += [left.contiguous(), right, *right.stride(), left.shape[1]]
    if len(lefts) == 1:
        pairs += [None] * len(pairs)
    # Each group may end in a tile that is not full.
    programs = (rows // tiling.rows + len(ends)) * triton.cdiv(width, tiling.columns)
    grouped_matmul[(programs,)](*pairs, ends, out, len(ends), width, **_settings(tiling))


def outer(dy: Tensor, x: Tensor, ends: Tensor, out: Tensor, overwrites: bool) -> None:
    """Adds each group's `dy.T @ x` to its matrix of `out`, or writes it there."""
    tiling = TILINGS["outer"]
    groups, height, width = out.shape
    tiles = triton.cdiv(height, tiling.rows) * triton.cdiv(width, tiling.columns)
    pointers = dy.contiguous(), x.contiguous(), ends, out
    grouped_outer[(tiles, groups)](*pointers, height, width, OVERWRITES=overwrites, **_settings(tiling))


def _settings(tiling: Tiling) -> dict[str, int]:
    sizes = {"ROWS": tiling.rows, "COLUMNS": tiling.columns, "STEP": tiling.step}
    return sizes | {"num_warps": tiling.warps, "num_stages": tiling.stages} | OPTIONS
