"""`row_head.plain_softmax` as one Triton kernel, with a program for each row of logits."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def softmax_rows(  # type: ignore[no-untyped-def]
    logits, targets, sums, scales,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FINDS: tl.constexpr, WRITES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * WIDTH, tl.load(targets + row)
    if FINDS:
        peak, total = -1e30, 0.0
        for start in range(0, WIDTH, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            # The load's mask is by the padded width, which keeps it vectorized.
            x = tl.where(ids < VOCAB, tl.load(own + ids, ids < WIDTH, 0.0).to(tl.float32), -1e30)
            new_peak = tl.maximum(peak, tl.max(x, 0))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), 0)
            peak = new_peak
        log_total = peak + tl.log(total)
        tl.store(sums + 2 * row, log_total)
        tl.store(sums + 2 * row + 1, tl.load(own + target, (target >= 0) & (target < VOCAB), 0.0).to(tl.float32))
        # No thread may overwrite the target's logit before all have read it.
        tl.debug_barrier()
    else:
        log_total = tl.load(sums + 2 * row)
    if WRITES:
        scale = tl.load(scales + row)
        for start in range(0, WIDTH, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            x = tl.load(own + ids, ids < WIDTH, 0.0).to(tl.float32)
            gradient = tl.where(ids < VOCAB, (tl.exp(x - log_total) - (ids == target).to(tl.float32)) * scale, 0.0)
            tl.store(own + ids, gradient.to(logits.dtype.element_ty), ids < WIDTH)


def tiling(width: int) -> tuple[int, int]:
    """The logits that a program takes at once, and its warps."""
    block = min(8192, triton.next_power_of_2(width))
    return block, max(4, block // 512)


def softmax(logits: Tensor, vocab: int, targets: Tensor, sums: Tensor, finds: bool, scales: Tensor | None) -> None:
    (rows, width), writes = logits.shape, scales is not None
    block, warps = tiling(width)
    pointers = logits, targets, sums, scales if writes else sums
    softmax_rows[(rows,)](*pointers, vocab, width, block, finds, writes, num_warps=warps)
