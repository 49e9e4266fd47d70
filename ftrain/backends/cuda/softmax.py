"""`row_head.plain_softmax` as one Triton kernel, with a program for each row of logits."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _capped(x, CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    if CAP > 0:
        x = CAP * (2 * tl.sigmoid(x * (2 / CAP)) - 1)
    return x


@triton.jit
def softmax_rows(  # type: ignore[no-untyped-def]
    logits, targets, sums, scales, z_scales,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FINDS: tl.constexpr, WRITES: tl.constexpr,
    HAS_Z: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * WIDTH, tl.load(targets + row)
    if FINDS:
        peak, total = -1e30, 0.0
        for start in range(0, WIDTH, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            # The load's mask is by the padded width, which keeps it vectorized.
            x = tl.where(ids < VOCAB, _capped(tl.load(own + ids, ids < WIDTH, 0.0).to(tl.float32), CAP), -1e30)
            new_peak = tl.maximum(peak, tl.max(x, 0))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), 0)
            peak = new_peak
        log_total = peak + tl.log(total)
        tl.store(sums + 2 * row, log_total)
        chosen = tl.load(own + target, (target >= 0) & (target < VOCAB), 0.0).to(tl.float32)
        tl.store(sums + 2 * row + 1, _capped(chosen, CAP))
        # No thread may overwrite the target's logit before all have read it.
        tl.debug_barrier()
    else:
        log_total = tl.load(sums + 2 * row)
    if WRITES:
        scale = tl.load(scales + row)
        for start in range(0, WIDTH, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            x = _capped(tl.load(own + ids, ids < WIDTH, 0.0).to(tl.float32), CAP)
            share = tl.exp(x - log_total)
            gradient = (share - (ids == target).to(tl.float32)) * scale
            if HAS_Z:
                gradient += share * (2 * log_total * tl.load(z_scales + row))
            if CAP > 0:
                gradient *= 1 - (x / CAP) * (x / CAP)
            tl.store(own + ids, tl.where(ids < VOCAB, gradient, 0.0).to(logits.dtype.element_ty), ids < WIDTH)


def tiling(width: int) -> tuple[int, int]:
    """Returns the number of logits that a Triton program takes at once, and its number of warps."""
    block = min(8192, triton.next_power_of_2(width))
    return block, max(4, block // 512)


def softmax(
    logits: Tensor, vocab: int, targets: Tensor, sums: Tensor, finds: bool, scales: Tensor | None,
    z_scales: Tensor | None = None, cap: float = 0.0,
) -> None:  # fmt: skip
    """Does what `row_head.plain_softmax` does, with one kernel launch."""
    (rows, width), writes = logits.shape, scales is not None
    block, warps = tiling(width)
    pointers = logits, targets, sums, scales if writes else sums, sums if z_scales is None else z_scales
    softmax_rows[(rows,)](*pointers, vocab, width, block, finds, writes, z_scales is not None, cap, num_warps=warps)
