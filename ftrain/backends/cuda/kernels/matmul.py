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

from ftrain.backends.cuda.kernels import OPTIONS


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


# A long epilogue gets tiles so small that two programs share a processor, and one multiplies during the other's.
TILINGS = {
    "plain": Tiling(128, 256, warps=8, stages=4, parts=2, is_persistent=True),
    "activated": Tiling(128, 128, warps=4, stages=3, parts=2, is_persistent=False),
    "gated": Tiling(128, 64, warps=4, stages=3, parts=1, is_persistent=False),
    "gradient": Tiling(128, 128, warps=4, stages=3, parts=4, is_persistent=False),
    "fp8": Tiling(128, 128, warps=8, stages=4, parts=1, is_persistent=True),
}
# A step along the inner dimension takes this much of each row, which is the widest swizzle.
_STEP_BYTES = 128


class Weight(NamedTuple):
    """A matmul's right operand, [inner, columns], and what goes with it.

    `thin` is a second right operand of one step at most, such as LoRA's B. It is transposed if `matrix` is.
    """

    matrix: Tensor
    thin: Tensor | None = None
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
def _steps(inner, STEP: tl.constexpr):
    steps = tl.cdiv(inner, STEP)
    # Triton would otherwise build the whole kernel a second time, for a matmul of no steps.
    tl.assume(steps > 0)
    return steps


@triton.jit
def _load(operand, thin_operand, step, steps, start, STEP: tl.constexpr, IS_BY_ROWS: tl.constexpr):
    """Loads a step of an operand's rows or columns from `start` on. A thin operand is one more step, the last.

    A matmul of its own, before the loop or after it, would make every instruction of the loop wait for the last.
    """
    inner = step * STEP
    if thin_operand is not None and step == steps - 1:
        operand = thin_operand
        inner = 0
    if IS_BY_ROWS:
        return operand.load([start, inner])
    else:
        return operand.load([inner, start])


@triton.jit
def _load_right(weight, thin_weight, step, steps, column, STEP: tl.constexpr, IS_TRANSPOSED: tl.constexpr):
    tile = _load(weight, thin_weight, step, steps, column, STEP, IS_TRANSPOSED)
    if IS_TRANSPOSED:
        tile = tile.T
    return tile


@triton.jit
def _add_bias(total, bias, column, columns):
    if bias is not None:
        column_ids = column + tl.arange(0, total.shape[1])[None, :]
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
    x, thin_left, weight, thin_right, bias, out, up_weight, up_thin_right, up_bias, up_out, hidden,
    rows, columns, inner,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr, IS_PERSISTENT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    steps = _steps(inner + (0 if thin_left is None else STEP), STEP)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=IS_PERSISTENT):
        row, column = _corner(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        up_total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            left = _load(x, thin_left, step, steps, row, STEP, True)
            right = _load_right(weight, thin_right, step, steps, column, STEP, IS_TRANSPOSED)
            total = tl.dot(left, right, total)
            if up_weight is not None:
                right = _load_right(up_weight, up_thin_right, step, steps, column, STEP, IS_TRANSPOSED)
                up_total = tl.dot(left, right, up_total)

        parts = _split(_add_bias(total, bias, column, columns).to(out.dtype), PARTS)
        if up_weight is not None:
            up_parts = _split(_add_bias(up_total, up_bias, column, columns).to(out.dtype), PARTS)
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
    dy, thin_left, weight, thin_right, gate, d_gate, up, d_up, rows, columns, inner,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr, IS_PERSISTENT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    steps = _steps(inner + (0 if thin_left is None else STEP), STEP)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=IS_PERSISTENT):
        row, column = _corner(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            left = _load(dy, thin_left, step, steps, row, STEP, True)
            right = _load_right(weight, thin_right, step, steps, column, STEP, IS_TRANSPOSED)
            total = tl.dot(left, right, total)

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
    steps = _steps(inner, STEP)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=IS_PERSISTENT):
        row, column = _corner(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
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
    thin_x: Tensor | None,
    weights: Sequence[Weight],
    outs: Sequence[Tensor],
    hidden: Tensor | None = None,
    activation: str = "",
) -> None:
    """Writes `x @ matrix + thin_x @ thin + bias` to `out`, for one weight or for those of a gate and an up projection.

    `hidden` gets the activation of the first result, times the second.
    """
    is_gated = len(weights) == 2
    tiling = TILINGS["gated" if is_gated else "plain" if hidden is None else "activated"]
    pointers: list = [_left(x, tiling), _left(thin_x, tiling)]
    for weight, out in zip(weights, outs, strict=True):
        pointers += [_right(weight.matrix, tiling), _right(weight.thin, tiling), weight.bias, _result(out, tiling)]
    if not is_gated:
        pointers += [None] * 4
    pointers.append(_result(hidden, tiling))
    _launch(forward_matmul, tiling, x, outs[0], pointers, _settings(weights[0], activation))


def backward(
    dy: Tensor,
    thin_dy: Tensor | None,
    weight: Weight,
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
    activation: str,
) -> None:
    """Writes the `gradients` of an activation's `inputs`, given that its result's is `dy @ matrix + thin_dy @ thin`."""
    tiling = TILINGS["gradient"]
    pointers = [_left(dy, tiling), _left(thin_dy, tiling), _right(weight.matrix, tiling), _right(weight.thin, tiling)]
    for x, gradient in zip(inputs, gradients, strict=True):
        pointers += [_result(x, tiling), _result(gradient, tiling)]
    if len(inputs) == 1:
        pointers += [None] * 2
    _launch(backward_matmul, tiling, dy, inputs[0], pointers, _settings(weight, activation))


def accumulate_fp8(total: Tensor, overwrites: bool, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> None:
    """Adds `a @ b.T` times both scales to an fp32 matrix, or writes it there."""
    tiling = TILINGS["fp8"]
    pointers = _left(a, tiling), _right(b.T, tiling), a_scale, b_scale, _result(total, tiling)
    _launch(accumulating_fp8_matmul, tiling, a, total, pointers, {"OVERWRITES": overwrites})


def _launch(
    kernel: triton.JITFunction, tiling: Tiling, left: Tensor, out: Tensor, pointers: Sequence, settings: dict
) -> None:
    rows, columns = out.shape
    programs = triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns)
    if tiling.is_persistent:
        # Every program takes at least two tiles, so that the self-check's small cases cover the way to the next.
        tiles_each = max(2, triton.cdiv(programs, _processors(out.device)))
        programs = triton.cdiv(programs, tiles_each)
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
        **OPTIONS,
    )


def _processors(device: torch.device) -> int:
    # Triton's interpreter runs one program at a time.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _settings(weight: Weight, activation: str) -> dict:
    return {"IS_TRANSPOSED": weight.matrix.stride(1) != 1, "ACTIVATION": activation}


def _left(x: Tensor | None, tiling: Tiling) -> TensorDescriptor | None:
    return None if x is None else TensorDescriptor.from_tensor(x, [tiling.rows, _STEP_BYTES // x.itemsize])


def _right(weight: Tensor | None, tiling: Tiling) -> TensorDescriptor | None:
    if weight is None:
        return None
    step = _STEP_BYTES // weight.itemsize
    if weight.stride(1) == 1:
        return TensorDescriptor.from_tensor(weight, [step, tiling.columns])
    return TensorDescriptor.from_tensor(weight.T, [tiling.columns, step])


def _result(x: Tensor | None, tiling: Tiling) -> TensorDescriptor | None:
    return None if x is None else TensorDescriptor.from_tensor(x, [tiling.rows, tiling.columns // tiling.parts])
