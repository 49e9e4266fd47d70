"""Matmuls for Hopper that do more work on a tile of the result while it is still in registers.

Operands come through tensor descriptors, which pad a ragged edge with zeros and clip what is stored past it. Every
row must therefore start at a multiple of 16 bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Tiling(NamedTuple):
    """How a matmul's result is shared among programs."""

    rows: int
    columns: int
    warps: int
    stages: int
    """The number of operand tiles that are on their way at once."""
    parts: int
    """The epilogue takes a tile in this many parts, which need less shared memory than the whole."""
    is_persistent: bool
    """Whether each processor runs one program, which loads its next tile during the epilogue of the last."""


TILINGS = {
    "plain": Tiling(128, 256, warps=8, stages=3, parts=2, is_persistent=True),
    "activated": Tiling(128, 256, warps=8, stages=3, parts=2, is_persistent=True),
    "gated": Tiling(128, 128, warps=8, stages=3, parts=1, is_persistent=True),
    "gradient": Tiling(128, 256, warps=8, stages=3, parts=4, is_persistent=True),
    "fp8": Tiling(128, 128, warps=8, stages=4, parts=1, is_persistent=True),
}
# A step along the inner dimension takes this much of each row, which is the widest swizzle.
_STEP_BYTES = 128


class Term(NamedTuple):
    """What is added to a matmul's result: a matmul whose inner dimension is thin, as LoRA's is, and a bias."""

    left: Tensor | None = None
    right: Tensor | None = None
    bias: Tensor | None = None


@triton.jit
def _corner(tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles go down bands of eight, so that those which run together share their operands in the L2 cache."""
    tiles_in_band = 8 * tl.cdiv(columns, COLUMNS)
    top = tile // tiles_in_band * 8
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, 8)
    within = tile % tiles_in_band
    return (top + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def _load_right(weight, inner, column, IS_TRANSPOSED: tl.constexpr):
    if IS_TRANSPOSED:
        return weight.load([column, inner]).T
    else:
        return weight.load([inner, column])


@triton.jit
def _add_term(total, left, right, bias, rank_stride, column_stride, row, column, rows, columns, RANK: tl.constexpr):
    row_ids = row + tl.arange(0, total.shape[0])[:, None]
    column_ids = column + tl.arange(0, total.shape[1])[None, :]
    if left is not None:
        inner = tl.arange(0, max(16, triton.next_power_of_2(RANK)))
        left_at = left + row_ids * RANK + inner[None, :]
        right_at = right + inner[:, None] * rank_stride + column_ids * column_stride
        left_tile = tl.load(left_at, (row_ids < rows) & (inner[None, :] < RANK), 0.0)
        right_tile = tl.load(right_at, (inner[:, None] < RANK) & (column_ids < columns), 0.0)
        total = tl.dot(left_tile, right_tile, total)
    if bias is not None:
        total += tl.load(bias + column_ids, column_ids < columns, 0.0).to(tl.float32)
    return total


@triton.jit
def _split(tile, PARTS: tl.constexpr):
    """Returns a tuple of a tile's columns in equal parts."""
    if PARTS == 1:
        return (tile,)
    else:
        halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        return _split(left, PARTS // 2) + _split(right, PARTS // 2)


@triton.jit
def _activation(x, NAME: tl.constexpr):
    """Returns the activation and its derivative. Both SiLU and GELU's tanh form are x * sigmoid(z(x))."""
    if NAME == "silu":
        z = x
        slope = 1.0
    else:
        z = x * (1.5957691216 + 0.0713548163 * x * x)
        slope = 1.5957691216 + 0.2140644488 * x * x
    share = tl.sigmoid(z)
    activated = x * share
    return activated, share + activated * (1 - share) * slope


@triton.jit(do_not_specialize=["rows"])
def forward_matmul(
    x, weight, out, thin_left, thin_right, bias, up_weight, up_out, up_thin_left, up_thin_right, up_bias,
    hidden, rank_stride, column_stride, rows, columns, inner,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr, IS_PERSISTENT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr, RANK: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=IS_PERSISTENT):
        row, column = _corner(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        up_total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(inner, STEP)):
            left = x.load([row, step * STEP])
            total = tl.dot(left, _load_right(weight, step * STEP, column, IS_TRANSPOSED), total)
            if up_weight is not None:
                up_total = tl.dot(left, _load_right(up_weight, step * STEP, column, IS_TRANSPOSED), up_total)

        total = _add_term(
            total, thin_left, thin_right, bias, rank_stride, column_stride, row, column, rows, columns, RANK
        )
        parts = _split(total.to(out.dtype), PARTS)
        if up_weight is not None:
            up_total = _add_term(
                up_total, up_thin_left, up_thin_right, up_bias, rank_stride, column_stride, row, column, rows, columns,
                RANK,
            )  # fmt: skip
            up_parts = _split(up_total.to(out.dtype), PARTS)
        for part in tl.static_range(PARTS):
            start = column + part * (COLUMNS // PARTS)
            out.store([row, start], parts[part])
            if hidden is not None:
                # It starts from the rounded values, as the backward pass will.
                activated, _ = _activation(parts[part].to(tl.float32), ACTIVATION)
                if up_weight is not None:
                    up_out.store([row, start], up_parts[part])
                    activated *= up_parts[part].to(tl.float32)
                hidden.store([row, start], activated.to(out.dtype))


@triton.jit(do_not_specialize=["rows"])
def backward_matmul(
    dy, weight, thin_left, thin_right, gate, d_gate, up, d_up, rank_stride, column_stride, rows, columns, inner,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr, IS_PERSISTENT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr, RANK: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=IS_PERSISTENT):
        row, column = _corner(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(inner, STEP)):
            left = dy.load([row, step * STEP])
            total = tl.dot(left, _load_right(weight, step * STEP, column, IS_TRANSPOSED), total)

        total = _add_term(
            total, thin_left, thin_right, None, rank_stride, column_stride, row, column, rows, columns, RANK
        )
        parts = _split(total, PARTS)
        for part in tl.static_range(PARTS):
            start = column + part * (COLUMNS // PARTS)
            activated, derivative = _activation(gate.load([row, start]).to(tl.float32), ACTIVATION)
            if up is not None:
                derivative *= up.load([row, start]).to(tl.float32)
                d_up.store([row, start], (parts[part] * activated).to(gate.dtype))
            d_gate.store([row, start], (parts[part] * derivative).to(gate.dtype))


@triton.jit
def accumulating_fp8_matmul(
    a, b, a_scale, b_scale, out, rows, columns, inner,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr, IS_PERSISTENT: tl.constexpr,
    OVERWRITES: tl.constexpr,
):  # fmt: skip
    scale = tl.load(a_scale) * tl.load(b_scale)
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=IS_PERSISTENT):
        row, column = _corner(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(inner, STEP)):
            left = a.load([row, step * STEP])
            right = b.load([column, step * STEP]).T
            # Hopper's fp8 cores keep only 14 bits of a sum, so each step's is moved to fp32, as cuBLAS does it.
            total = tl.dot(left, right, total, max_num_imprecise_acc=STEP)

        parts = _split(total * scale, PARTS)
        for part in tl.static_range(PARTS):
            start = column + part * (COLUMNS // PARTS)
            if OVERWRITES:
                out.store([row, start], parts[part])
            else:
                # The addition runs in the background. No other program has this tile, so its order is fixed.
                out.atomic_add([row, start], parts[part])


def forward(
    x: Tensor,
    weights: Sequence[Tensor],
    terms: Sequence[Term],
    outs: Sequence[Tensor],
    hidden: Tensor | None = None,
    activation: str = "",
) -> None:
    """Writes `x @ weight + term` to `out`, for one weight, or for the two of a gate and an up projection.

    `hidden` gets the activation of the first result, times the second.
    """
    is_gated = len(weights) == 2
    tiling = TILINGS["gated" if is_gated else "plain" if hidden is None else "activated"]
    terms, strides = _laid_out_alike(terms)
    first = _right(weights[0], tiling), _result(outs[0], tiling), *terms[0]
    second: tuple = (None,) * len(first)
    if is_gated:
        second = _right(weights[1], tiling), _result(outs[1], tiling), *terms[1]
    pointers = _left(x, tiling), *first, *second, _result(hidden, tiling), *strides
    settings = _settings(weights[0], terms[0], activation)
    _launch(forward_matmul, tiling, x, outs[0], pointers, settings)


def backward(
    dy: Tensor, weight: Tensor, term: Term, inputs: Sequence[Tensor], gradients: Sequence[Tensor], activation: str
) -> None:
    """Writes the `gradients` of an activation's `inputs`, given that its result's is `dy @ weight + term`."""
    tiling = TILINGS["gradient"]
    first = _result(inputs[0], tiling), _result(gradients[0], tiling)
    second: tuple = None, None
    if len(inputs) == 2:
        second = _result(inputs[1], tiling), _result(gradients[1], tiling)
    (term,), strides = _laid_out_alike([term])
    pointers = _left(dy, tiling), _right(weight, tiling), term.left, term.right, *first, *second, *strides
    _launch(backward_matmul, tiling, dy, inputs[0], pointers, _settings(weight, term, activation))


def accumulate_fp8(total: Tensor, overwrites: bool, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> None:
    """Adds `a @ b.T` times both scales to an fp32 matrix, or writes it there."""
    tiling = TILINGS["fp8"]
    pointers = _left(a, tiling), _right(b.T, tiling), a_scale, b_scale, _result(total, tiling)
    _launch(accumulating_fp8_matmul, tiling, a, total, pointers, {"OVERWRITES": overwrites})


def _launch(
    kernel: triton.JITFunction, tiling: Tiling, left: Tensor, out: Tensor, pointers: tuple, settings: dict
) -> None:
    rows, columns = out.shape
    programs = triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns)
    if tiling.is_persistent:
        programs = min(programs, _processors(out.device))
    kernel[(programs,)](
        *pointers,
        rows,
        columns,
        left.shape[1],
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        STEP=_STEP_BYTES // left.itemsize,
        PARTS=tiling.parts,
        IS_PERSISTENT=tiling.is_persistent,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **settings,
    )


def _processors(device: torch.device) -> int:
    # Triton's interpreter runs one program at a time.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _settings(weight: Tensor, term: Term, activation: str) -> dict:
    rank = 0 if term.left is None else term.left.shape[1]
    return {"IS_TRANSPOSED": weight.stride(1) != 1, "RANK": rank, "ACTIVATION": activation}


def _left(x: Tensor, tiling: Tiling) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [tiling.rows, _STEP_BYTES // x.itemsize])


def _right(weight: Tensor, tiling: Tiling) -> TensorDescriptor:
    step = _STEP_BYTES // weight.itemsize
    if weight.stride(1) == 1:
        return TensorDescriptor.from_tensor(weight, [step, tiling.columns])
    return TensorDescriptor.from_tensor(weight.T, [tiling.columns, step])


def _result(x: Tensor | None, tiling: Tiling) -> TensorDescriptor | None:
    return None if x is None else TensorDescriptor.from_tensor(x, [tiling.rows, tiling.columns // tiling.parts])


def _laid_out_alike(terms: Sequence[Term]) -> tuple[list[Term], tuple[int, ...]]:
    """Returns the terms with contiguous left operands, and the strides that their right operands share."""
    layouts = {term.right.stride() for term in terms if term.right is not None}
    strides: tuple[int, ...] = (0, 0)
    alike = []
    for left, right, bias in terms:
        if left is not None and right is not None:
            left = left.contiguous()
            right = right.contiguous() if len(layouts) > 1 else right
            strides = right.stride()
        alike.append(Term(left, right, bias))
    return alike, strides
