"""The head, its softmax and both gradients in one pass, over a few rows at a time.

Logits are made in tiles of the vocabulary and exponentiated at once, each tile against its own maximum
where their range calls for that. They are never normalized: that factor is one number per tile and row,
and scales the narrow side of the two gradient products instead. Ranks that split the vocabulary are more tiles.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftrain.compiler.kernels.adding import add_product_, add_rows_
from ftrain.compiler.kernels.collectives import Group, start_gather
from ftrain.compiler.kernels.registry import operator
from ftrain.core.torch_internals import as_if_called_directly


class HeadOptions(NamedTuple):
    rows: int
    tile: int
    swaps: bool
    ranks: int
    fused: bool
    """Whether to compile the exponentials; a CPU gains nothing by it."""


# With a row's target within this of 0, and its sums below the limit, fp32 holds its exponentials as they are.
_NEAR_ZERO, _SUM_LIMIT = 30.0, 2.0**80


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """In place; returns each row's maximum and sum. exp2 is up to four times as fast as exp on a CPU."""
    wide = logits.float()
    peak = wide.amax(1, keepdim=True)
    powers = torch.add(peak / -log(2), wide, alpha=1 / log(2), out=wide).exp2_()
    if wide is not logits:
        logits.copy_(powers)
    return peak[:, 0], powers.sum(1)


@cache
def _fused_exponentiate() -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    return as_if_called_directly()(torch.compile(_exponentiate, fullgraph=True, dynamic=True))


def _fill(
    tiles: Sequence[Tensor], x: Tensor, parts: Sequence[Tensor], chosen: Tensor, fused: bool
) -> tuple[Tensor, Tensor]:
    """With the exponentials of the logits less a shift. Returns the shifts and the sums, [tile, row]."""
    # Looking at values would stall an accelerator.
    if x.is_cpu and x.dtype == torch.float32 and chosen.abs().max() < _NEAR_ZERO:
        scaled = x / log(2)
        sums = torch.stack(
            [torch.mm(scaled, p.T, out=tile).exp2_().sum(1) for p, tile in zip(parts, tiles, strict=True)]
        )
        if sums.max() < _SUM_LIMIT:
            return torch.zeros_like(sums), sums
    exponentiate = _fused_exponentiate() if fused else _exponentiate
    peaks, totals = zip(
        *(exponentiate(torch.mm(x, p.T, out=tile)) for p, tile in zip(parts, tiles, strict=True)), strict=True
    )
    return torch.stack(peaks), torch.stack(totals)


def _chunk(
    x: Tensor,
    head: Tensor,
    targets: Tensor,
    scales: Tensor | None,
    d_head: Tensor | None,
    space: Tensor,
    options: HeadOptions,
    group: str,
) -> tuple[Tensor, Tensor | None]:
    parts = head.split(options.tile)
    tiles = [each.view(len(x), -1) for each in space[: len(head) * len(x)].split(options.tile * len(x))]
    ids = targets.clamp(0, len(head) - 1)
    mine, chosen = ids == targets, (x.float() * head[ids].float()).sum(-1).to(x.dtype).float()
    peaks, sums = _fill(tiles, x, parts, chosen, options.fused)
    log_total, chosen = (peaks + sums.log()).logsumexp(0), chosen * mine
    if options.ranks > 1:
        ranks = Group(group, options.ranks, options.swaps)
        everyone = start_gather(torch.stack([log_total, chosen]), ranks)()
        log_total, chosen = everyone[:, 0].logsumexp(0), everyone[:, 1].sum(0)
    if scales is None:
        return log_total - chosen, None

    # A target's own term is (p - 1) * scale. Its tile's factor can underflow, so the 1 is taken off in
    # the tile only where p is large, which is where taking it off afterwards would cancel digits.
    factors = (peaks - log_total).exp()
    rows = torch.arange(len(x), device=x.device)
    own_tile = ids // options.tile
    first, own_factor = own_tile * options.tile, factors[own_tile, rows]
    own = first * len(x) + rows * (len(head) - first).clamp(max=options.tile) + ids - first
    inside = mine & (log_total - chosen < 8 * log(2))
    space[own] = (space[own] - torch.where(inside, 1 / own_factor, 0)).to(space.dtype)
    outside = (-scales * (mine & ~inside))[:, None]
    dx = outside * head[ids]
    if d_head is not None:
        add_rows_(d_head, ids, outside * x)
    for number, (part, tile, factor) in enumerate(zip(parts, tiles, (factors * scales)[..., None], strict=True)):
        dx.addcmul_(tile @ part, factor)
        if d_head is not None:
            add_product_(d_head.narrow(0, number * options.tile, len(part)), tile.T, (x * factor).to(x.dtype))
    return log_total - chosen, dx.to(x.dtype)


def _head_pass_(
    x: Tensor,
    head: Tensor,
    targets: Tensor,
    valid: Tensor,
    settings: list[int],
    group: str,
    scales: Tensor | None,
    d_head: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each valid row's loss, and the gradient of `x` for `scales`; that of the head is added to `d_head`."""
    options = HeadOptions(*settings)  # type: ignore[arg-type]
    losses, dx = x.new_zeros(len(x), dtype=torch.float32), x.new_zeros(x.shape if scales is not None else 0)
    # Finding the rows that carry a loss would stall an accelerator.
    wanted = valid.nonzero()[:, 0] if x.is_cpu else torch.arange(len(x), device=x.device)
    if not len(wanted):
        return losses, dx
    chunks = wanted.chunk(-(-len(wanted) // options.rows))
    space = x.new_empty(len(head) * len(chunks[0]))
    for rows in chunks:
        scale = None if scales is None else scales[rows]
        losses[rows], gradient = _chunk(x[rows], head, targets[rows], scale, d_head, space, options, group)
        if gradient is not None:
            dx[rows] = gradient
    return losses, dx


def _head_losses(x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, settings: list[int], group: str) -> Tensor:
    return _head_pass_(x, head, targets, valid, settings, group, None, None)[0]


def _head_gradients(
    x: Tensor,
    head: Tensor,
    targets: Tensor,
    valid: Tensor,
    settings: list[int],
    group: str,
    scales: Tensor,
    trains: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    d_head = head.new_zeros(head.shape if trains else 0, dtype=torch.float32)
    return *_head_pass_(x, head, targets, valid, settings, group, scales, d_head if trains else None), d_head


def _shapes(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), dtype=torch.float32), x.new_empty(x.shape)


head_pass_ = operator(_head_pass_, _shapes, mutates=["d_head"])
head_losses = operator(_head_losses, lambda x, *_: _shapes(x)[0])
head_gradients = operator(
    _head_gradients,
    lambda x, head, *rest: (*_shapes(x), head.new_empty(head.shape if rest[-1] else 0, dtype=torch.float32)),
)


class HeadLosses(torch.autograd.Function):
    """The backward pass makes the losses again; in one graph, the compiler drops the forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, head)
        ctx.rest = rest
        return head_losses(x, head, *rest)

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        trains = ctx.needs_input_grad[1]
        _, dx, d_head = head_gradients(*ctx.saved_tensors, *ctx.rest, scales, trains)
        return dx, d_head if trains else None, *[None] * len(ctx.rest)
