"""Attention for CPUs, from batched products over blocks of queries.

torch's fused CPU kernel multiplies one head at a time and skips little of what is masked.
For long rows, the backward pass makes each block's scores again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, fx

from ftrain.backends.operators import Work, attention_work, operator
from ftrain.core.nodes import USEFUL, noting, value
from ftrain.core.torch_internals import softmax_backward
from ftrain.primitives.masks import AttentionOptions

# The scores that exist at once: about what a last-level cache holds.
_SCORES = 1 << 20
# A row this short is two blocks at most, whose weights are cheaper to keep than to make again.
_BLOCK, _SHORT = 128, 256


@lru_cache(maxsize=16)
def _future(size: int) -> Tensor:
    return torch.full((size, size), -torch.inf).triu(1)[:, None]


def _weights(
    q: Tensor, k: Tensor, documents: Tensor | None, ends: Tensor | None, edges: list[int], causal: bool, window: int
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Tensor, Tensor, Tensor]]:
    """Yields, for each block: the indices of its queries and of its keys, those two tensors, and its softmax."""
    batch, heads, _, group, _ = q.shape
    length, every = k.shape[2], slice(None)
    spans = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    start, options = 0, AttentionOptions(causal=causal, window=window or None, ends=ends)
    for block, seen in options.blocks(spans, _BLOCK, length):
        queries, start = slice(start, start + len(block)), start + len(block)
        step = max(1, _SCORES // (heads * len(block) * group * len(seen)))
        for rows in (slice(first, first + step) for first in range(0, batch, step)):
            mask, keys = None, seen
            if window or documents is not None or ends is not None:
                own, own_ends = (None if each is None else each[rows] for each in (documents, ends))
                mask = replace(options, documents=own, ends=own_ends).visible(block, seen, q.device)
                # In a packed row, most keys belong to documents that none of these queries is in.
                wanted = mask.flatten(0, 2).any(0).nonzero()
                cut = slice(int(wanted[0]), int(wanted[-1]) + 1)
                mask, keys = mask[..., cut], seen[cut]
            at_q, at_k = (rows, every, queries), (rows, every, slice(keys.start, keys.stop))
            own_q, own_k = _stacked(q[at_q]), _stacked(k[at_k])
            scores = own_q @ own_k.mT
            by_row = scores.view(-1, heads, len(block), group, len(keys))
            if mask is not None:
                by_row.add_(torch.where(mask, 0.0, -torch.inf).unsqueeze(-2))
            elif causal:
                by_row[..., -len(block) :].add_(_future(len(block)))
            yield at_q, at_k, own_q, own_k, torch.softmax(scores, -1, out=scores)


def _stacked(x: Tensor) -> Tensor:
    """Reshapes `x` to one matrix for each key-value head of each row. A group's query heads share one matrix."""
    return x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1]).contiguous()


def _attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Tensor | None,
    ends: Tensor | None,
    edges: list[int],
    causal: bool,
    window: int,
) -> Tensor:
    y = q.new_empty(*q.shape[:-1], v.shape[-1])
    for at_q, at_k, _, _, weights in _weights(q, k, documents, ends, edges, causal, window):
        part = y[at_q]
        part.copy_((weights @ _stacked(v[at_k])).view(part.shape))
    return y


def _attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Tensor | None,
    ends: Tensor | None,
    edges: list[int],
    causal: bool,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for at_q, at_k, own_q, own_k, weights in _weights(q, k, documents, ends, edges, causal, window):
        d_out, queries, keys, values = _stacked(dy[at_q]), dq[at_q], dk[at_k], dv[at_k]
        d_scores = softmax_backward(d_out @ _stacked(v[at_k]).mT, weights)
        queries.copy_((d_scores @ own_k).view(queries.shape))
        keys.add_((d_scores.mT @ own_q).view(keys.shape))
        values.add_((weights.mT @ d_out).view(values.shape))
    return dq, dk, dv


def _work(node: fx.Node) -> Work:
    arguments: Any = node.args
    is_backward = node.target is attention_backward
    q, k = (value(each).shape for each in arguments[is_backward:][:2])
    one_row = q[1] * min(q[2], _BLOCK) * q[3] * k[2]
    scores = 4 * one_row * max(1, min(q[0], _SCORES // one_row))
    work = attention_work(
        prod(q) * AttentionOptions(causal=arguments[-2], window=arguments[-1] or None).keys_seen(k[2]), is_backward
    )
    return work._replace(workspace=scores * (1 + is_backward))


attention_forward = operator(
    _attention_forward, lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]), work=_work
)
attention_backward = operator(
    _attention_backward, lambda dy, *rest: tuple(x.new_empty(x.shape) for x in rest[:3]), work=_work
)


class _Attention(torch.autograd.Function):
    """Blockwise attention for long rows, whose backward pass recomputes each block's softmax."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.rest = rest
        return attention_forward(q, k, v, *rest)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *attention_backward(dy.contiguous(), *ctx.saved_tensors, *ctx.rest), *[None] * len(ctx.rest)


class _MaskedProduct(torch.autograd.Function):
    """The product `a @ b`, marked so that in both passes only its unmasked `share` counts as useful FLOPs."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, share: float) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.share = share
        with noting(USEFUL, share):
            return a @ b

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b = ctx.saved_tensors
        with noting(USEFUL, ctx.share):
            return dy @ b.mT, a.mT @ dy, None


def _written_out(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions) -> Tensor:
    """Computes attention for short rows from plain operators, so that the softmax is kept for the backward pass."""
    blocks, parts = list(options.blocks(spans, _BLOCK, k.shape[2])), []
    for (block, seen), queries in zip(blocks, q.split([len(block) for block, _ in blocks], 2), strict=True):
        keys, values = (x[:, :, seen.start : seen.stop].contiguous() for x in (k, v))
        mask = torch.where(options.visible(block, seen, q.device), 0.0, -torch.inf)
        # This makes Inductor keep the mask, which it would otherwise work out again for each head.
        mask = mask.as_strided(mask.shape, mask.stride())
        rows, share = queries.shape[2:4], options.keys_seen(k.shape[2]) / len(seen)
        scores = _MaskedProduct.apply(queries.contiguous().flatten(2, 3), keys.mT, share).unflatten(2, rows)
        weights = (scores + mask.unsqueeze(-2)).softmax(-1).flatten(2, 3)
        parts.append(_MaskedProduct.apply(weights, values, share).unflatten(2, rows))
    return torch.cat(parts, 2)


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions) -> Tensor:
    """Computes what `primitives.masks.attend` does, for options without a cap."""
    q = rearrange(q * q.shape[-1] ** -0.5, "batch seq (heads group) dim -> batch heads seq group dim", heads=k.shape[2])
    k, v = (rearrange(x, "batch seq heads dim -> batch heads seq dim") for x in (k, v))
    if k.shape[2] <= _SHORT:
        y = _written_out(q, k, v, spans, options)
    else:
        edges = [edge for span in spans for edge in (span.start, span.stop)]
        mask = options.documents, options.ends, edges, options.causal, options.window or 0
        y = _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), *mask)
    return rearrange(y, "batch heads seq group dim -> batch seq (heads group) dim")
