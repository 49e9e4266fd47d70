"""`row_head.plain_softmax` as one kernel, with a program for each row of logits.

A row's last block stays in registers between finding the sums and writing the gradient, so a row of one block is read
only once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ftrain.backends.cuda.kernels import OPTIONS

LONGEST_BLOCK = 1 << 15
"""The most logits that a program can hold."""
# A longer row goes in blocks that leave room for several programs on a processor.
_STREAMED_BLOCK = 1 << 13


@triton.jit
def _capped(x, CAP: tl.constexpr):
    x = x.to(tl.float32)
    if CAP > 0:
        x = CAP * (2 * tl.sigmoid(x * (2 / CAP)) - 1)
    return x


@triton.jit
def _gradient(x, log_total, weight, subtracted, CAP: tl.constexpr):
    gradient = tl.exp(x - log_total) * weight - subtracted
    if CAP > 0:
        gradient *= 1 - (x / CAP) * (x / CAP)
    return gradient


@triton.jit
def softmax_rows(
    logits, targets, sums, scales, z_scales,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FINDS: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    has_target = (target >= 0) & (target < VOCAB)
    target_logit = _capped(tl.load(logits + target, has_target, 0.0), CAP)

    # The load's mask is by the padded width, which keeps it vectorized.
    ids = tl.arange(0, BLOCK)
    LAST: tl.constexpr = (VOCAB - 1) // BLOCK * BLOCK
    last = _capped(tl.load(logits + LAST + ids, LAST + ids < WIDTH, 0.0), CAP)
    last = tl.where(LAST + ids < VOCAB, last, -1e9)
    if FINDS:
        peak = tl.max(last, 0)
        total = tl.sum(tl.exp(last - peak), 0)
        for start in range(0, LAST, BLOCK):
            x = _capped(tl.load(logits + start + ids, eviction_policy="evict_last"), CAP)
            new_peak = tl.maximum(peak, tl.max(x, 0))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), 0)
            peak = new_peak
        log_total = peak + tl.log(total)
        tl.store(sums + 2 * row, log_total)
        tl.store(sums + 2 * row + 1, target_logit)
    else:
        log_total = tl.load(sums + 2 * row)

    if scales is not None:
        scale = tl.load(scales + row)
        weight = scale
        if z_scales is not None:
            weight += 2 * log_total * tl.load(z_scales + row)
        dtype = logits.dtype.element_ty
        # No thread may overwrite the target's logit before all have read it.
        tl.debug_barrier()
        gradient = tl.where(LAST + ids < VOCAB, _gradient(last, log_total, weight, 0.0, CAP), 0.0)
        tl.store(logits + LAST + ids, gradient.to(dtype), LAST + ids < WIDTH)
        # Going backwards, it starts with the blocks that are likeliest to be in the L2 cache still.
        for done in range(0, LAST, BLOCK):
            at = logits + (LAST - BLOCK - done) + ids
            x = _capped(tl.load(at, eviction_policy="evict_first"), CAP)
            tl.store(at, _gradient(x, log_total, weight, 0.0, CAP).to(dtype))
        # The target's own gradient is written last, which spares comparing every id with it.
        tl.debug_barrier()
        tl.store(logits + target, _gradient(target_logit, log_total, weight, scale, CAP).to(dtype), has_target)


def tiling(width: int) -> tuple[int, int]:
    """Returns the number of logits that a program takes at once, and its number of warps."""
    block = triton.next_power_of_2(width) if width <= LONGEST_BLOCK else _STREAMED_BLOCK
    return block, min(16, max(4, block // 512))


def softmax(
    logits: Tensor,
    vocab: int,
    targets: Tensor,
    sums: Tensor,
    finds: bool,
    scales: Tensor | None,
    z_scales: Tensor | None,
    cap: float,
) -> None:
    rows, width = logits.shape
    block, warps = tiling(width)
    pointers = logits, targets, sums, scales, z_scales
    softmax_rows[(rows,)](*pointers, vocab, width, block, finds, cap, num_warps=warps, **OPTIONS)
