"""The head for CPUs, in tiles that stay in the cache.

Logits are made in tiles of the vocabulary and exponentiated at once, each tile against its own maximum
where their range calls for that. They are never normalized: that factor is one number per tile and row,
and scales the narrow side of the two gradient products instead. Ranks that split the vocabulary are more tiles.
"""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor

from ftrain.backends.adding import add_product_, add_rows_
from ftrain.backends.cpu.send_receive import SendReceiveGroup
from ftrain.backends.head import HeadKernel, HeadTask, combine_ranks
from ftrain.backends.row_head import PLAIN

# If the target's logit is this near 0 and the sums are below the limit, fp32 needs no shift by the maximum.
_NEAR_ZERO, _SUM_LIMIT = 30.0, 2.0**80


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replaces each row of logits by `exp(logits - maximum)` in place, and returns the rows' maxima and sums.

    It uses exp2, which is up to four times as fast as exp on a CPU.
    """
    wide = logits.float()
    peak = wide.amax(1, keepdim=True)
    powers = torch.add(peak / -log(2), wide, alpha=1 / log(2), out=wide).exp2_()
    if wide is not logits:
        logits.copy_(powers)
    return peak[:, 0], powers.sum(1)


def _fill(tiles: Sequence[Tensor], x: Tensor, parts: Sequence[Tensor], chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Fills `tiles` with `exp(logits - shift)`, and returns the shifts and the sums, both [tile, row]."""
    if x.dtype == torch.float32 and chosen.abs().max() < _NEAR_ZERO:
        scaled = x / log(2)
        sums = torch.stack(
            [torch.mm(scaled, p.T, out=tile).exp2_().sum(1) for p, tile in zip(parts, tiles, strict=True)]
        )
        if sums.max() < _SUM_LIMIT:
            return torch.zeros_like(sums), sums
    peaks, totals = zip(
        *(_exponentiate(torch.mm(x, p.T, out=tile)) for p, tile in zip(parts, tiles, strict=True)), strict=True
    )
    return torch.stack(peaks), torch.stack(totals)


def _chunk(task: HeadTask, rows: Tensor, space: Tensor) -> tuple[Tensor, Tensor | None]:
    x, targets, head, d_head = task.x[rows], task.targets[rows], task.head, task.d_head
    parts = head.split(task.tile)
    tiles = [each.view(len(x), -1) for each in space[: len(head) * len(x)].split(task.tile * len(x))]
    ids = targets.clamp(0, len(head) - 1)
    mine, chosen = ids == targets, (x.float() * head[ids].float()).sum(-1).to(x.dtype).float()
    peaks, sums = _fill(tiles, x, parts, chosen)
    log_total, chosen = (peaks + sums.log()).logsumexp(0), chosen * mine
    if task.group.size > 1:
        log_total, chosen = combine_ranks(torch.stack([log_total, chosen], 1), task.group).unbind(1)
    found = torch.stack([log_total - chosen, log_total], 1)
    if task.scales is None:
        return found, None
    scales = task.scales[rows]

    # A target's own term is (p - 1) * scale. Its tile's factor can underflow, so the 1 is taken off in
    # the tile only where p is large, which is where taking it off afterwards would cancel digits.
    factors = (peaks - log_total).exp()
    rows = torch.arange(len(x), device=x.device)
    own_tile = ids // task.tile
    first, own_factor = own_tile * task.tile, factors[own_tile, rows]
    own = first * len(x) + rows * (len(head) - first).clamp(max=task.tile) + ids - first
    inside = mine & (log_total - chosen < 8 * log(2))
    space[own] = (space[own] - torch.where(inside, 1 / own_factor, 0)).to(space.dtype)
    outside = (-scales * (mine & ~inside))[:, None]
    dx = outside * head[ids]
    if d_head is not None:
        add_rows_(d_head, ids, outside * x)
    for number, (part, tile, factor) in enumerate(zip(parts, tiles, (factors * scales)[..., None], strict=True)):
        dx.addcmul_(tile @ part, factor)
        if d_head is not None:
            add_product_(d_head.narrow(0, number * task.tile, len(part)), tile.T, (x * factor).to(x.dtype))
    return found, dx.to(x.dtype)


def _in_tiles(task: HeadTask) -> tuple[Tensor, Tensor]:
    x, wanted = task.x, task.valid.nonzero()[:, 0]
    if task.cap or task.z_scales is not None:
        # The tiles keep only exponentials, from which a cap's slope cannot be had.
        return PLAIN.run(task._replace(wanted=wanted))
    losses, dx = x.new_zeros(len(x), 2, dtype=torch.float32), x.new_zeros(x.shape if task.scales is not None else 0)
    if not len(wanted):
        return losses, dx
    chunks = wanted.chunk(-(-len(wanted) // task.rows))
    space = x.new_empty(len(task.head) * len(chunks[0]))
    for rows in chunks:
        losses[rows], gradient = _chunk(task, rows, space)
        if gradient is not None:
            dx[rows] = gradient
    return losses, dx


TILED = HeadKernel("tiled", _in_tiles, SendReceiveGroup)
