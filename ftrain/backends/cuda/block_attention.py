"""Attention under a mask by our own kernel: its operators, their plain definitions and their checks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends.cuda.block_masks import BlockMask, block_mask
from ftrain.backends.fast_kernel import Case, FastKernel, Variant
from ftrain.backends.operators import Work, attention_work, operator
from ftrain.core.nodes import value
from ftrain.primitives.masks import AttentionOptions

_LARGEST_HEAD = 128
# The last two dimensions of a kernel's grid.
_MOST_PROGRAMS = 65535


def takes(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    size = q.shape[3]
    if q.itemsize != 2 or not q.dtype == k.dtype == v.dtype or len(q) > _MOST_PROGRAMS or q.shape[1] > k.shape[1]:
        return False
    if size % 16 or size > _LARGEST_HEAD or size != v.shape[3] or options.cap:
        return False
    # With `ends`, a window counts the visible keys, which positions alone do not tell.
    return options.ends is None or not options.window


def attend_by_blocks(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions) -> Tensor:
    """Computes what `primitives.masks.attend` does."""
    parts = []
    for span, queries in zip(spans, q.split([len(span) for span in spans], 1), strict=True):
        keys = span.stop if options.causal else k.shape[1]
        mask = block_mask(options, len(q), span, keys, q.device)
        operands = [x.contiguous() for x in (queries, k[:, :keys], v[:, :keys])]
        parts.append(_Attention.apply(*operands, *mask))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _block_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, by_queries: Tensor, by_keys: Tensor, documents: Tensor | None,
    ends: Tensor | None, offset: int, causal: bool, window: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from ftrain.backends.cuda.kernels import attention

    mask = BlockMask(by_queries, by_keys, documents, ends, offset, causal, window)
    y, log_sums = _like_results(q)
    attention.forward(q, k, v, mask, y, log_sums)
    return y, log_sums


def _block_attention_backward(
    dy: Tensor, y: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor, by_queries: Tensor, by_keys: Tensor,
    documents: Tensor | None, ends: Tensor | None, offset: int, causal: bool, window: int,
) -> list[Tensor]:  # fmt: skip
    from ftrain.backends.cuda.kernels import attention

    mask = BlockMask(by_queries, by_keys, documents, ends, offset, causal, window)
    gradients = _like_gradients(dy, y, log_sums, q, k, v)
    attention.backward(q, k, v, mask, y, log_sums, dy, gradients)
    return gradients


def _like_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, queries, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(rows, heads, queries, dtype=torch.float32)


def _like_gradients(dy: Tensor, y: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _call_of(node: fx.Node) -> tuple[Tensor, Tensor, BlockMask]:
    """Returns the queries, the keys and the mask of a traced call of either operator."""
    arguments: Any = fx.map_arg(node.args, value)
    q, k, _, *mask = arguments[-3 - len(BlockMask._fields) :]
    return q, k, BlockMask(*mask)


def _work(node: fx.Node) -> Work:
    """Returns a call's cost as if each row were one document."""
    q, k, mask = _call_of(node)
    options = AttentionOptions(causal=mask.causal, window=mask.window or None)
    return attention_work(q.numel() * options.keys_seen_by_last(q.shape[1], k.shape[1]), node.target is backward)


forward = operator(_block_attention_forward, _like_results, work=_work)
backward = operator(_block_attention_backward, _like_gradients, work=_work)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any) -> Tensor:
        y, log_sums = forward(q, k, v, *mask)
        ctx.save_for_backward(y, log_sums, q, k, v)
        ctx.mask = mask
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(dy.contiguous(), *ctx.saved_tensors, *ctx.mask), *[None] * len(ctx.mask)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """Returns [batch, heads, seq, size] in fp32, with each of a group's heads given its own copy."""
    return x.float().repeat_interleave(heads // x.shape[2], dim=2).transpose(1, 2)


def _scores(q: Tensor, k: Tensor, mask: BlockMask) -> Tensor:
    """Returns all the scores under the mask's definition, with no look at its tables."""
    _, queries, heads, size = q.shape
    options = AttentionOptions(causal=mask.causal, window=mask.window or None, documents=mask.documents, ends=mask.ends)
    is_visible = options.visible(range(mask.offset, mask.offset + queries), range(k.shape[1]), q.device)
    scores = _by_head(q, heads) @ _by_head(k, heads).mT * size**-0.5
    return scores.masked_fill(~is_visible, -torch.inf)


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, *mask: Any) -> tuple[Tensor, Tensor]:
    scores = _scores(q, k, BlockMask(*mask))
    y = scores.softmax(-1) @ _by_head(v, q.shape[2])
    return y.transpose(1, 2).to(q.dtype).contiguous(), scores.logsumexp(-1)


def _plain_backward(
    dy: Tensor, y: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor, *mask: Any
) -> list[Tensor]:
    _, _, heads, size = q.shape
    weights = (_scores(q, k, BlockMask(*mask)) - log_sums[..., None]).exp()
    d_out = _by_head(dy, heads)
    mean = (d_out * _by_head(y, heads)).sum(-1, keepdim=True)
    d_scores = weights * (d_out @ _by_head(v, heads).mT - mean) * size**-0.5
    by_head = d_scores @ _by_head(k, heads), d_scores.mT @ _by_head(q, heads), weights.mT @ d_out
    gradients = []
    for x, gradient in zip((q, k, v), by_head, strict=True):
        summed_over_groups = gradient.unflatten(1, (x.shape[2], -1)).sum(2)
        gradients.append(summed_over_groups.transpose(1, 2).to(x.dtype).contiguous())
    return gradients


def _variant_of(node: fx.Node) -> Variant:
    q, k, mask = _call_of(node)
    labels = {"has_documents": mask.documents is not None, "has_ends": mask.ends is not None}
    shapes = {"head_size": q.shape[3], "is_grouped": q.shape[2] != k.shape[2]}
    return {"dtype": q.dtype, "causal": mask.causal, "has_window": mask.window > 0, **labels, **shapes}


def _cases(
    dtype: torch.dtype, head_size: int, is_grouped: bool, causal: bool, has_window: bool, has_documents: bool,
    has_ends: bool,
) -> Iterator[Case]:  # fmt: skip
    # One document is a single token, one has no queries, one spans whole blocks, and one comes back.
    lengths = torch.tensor([1, 9, 20, 7, 3, 232])
    documents = torch.tensor([0, 1, 2, 4, 2, 3]).repeat_interleave(lengths)
    documents = torch.stack([documents, documents.flip(0)])
    keys = documents.shape[1]
    # Two branches share a beginning.
    ends = torch.tensor([keys, 200, keys]).repeat_interleave(torch.tensor([130, 70, keys - 200])).expand(2, keys)
    options = AttentionOptions(
        causal=causal,
        window=150 if has_window else None,
        documents=documents if has_documents else None,
        ends=ends if has_ends else None,
    )
    span = range(16, keys)
    mask = block_mask(options, len(documents), span, keys, documents.device)
    q, dy = torch.randn(2, len(documents), len(span), 2, head_size).to(dtype)
    k, v = torch.randn(2, len(documents), keys, 1 if is_grouped else 2, head_size).to(dtype)
    yield Case(forward, (q, k, v, *mask))
    yield Case(backward, (dy, *_plain_forward(q, k, v, *mask), q, k, v, *mask))


BLOCK_ATTENTION = FastKernel(
    name="Triton block attention",
    definitions={forward: _plain_forward, backward: _plain_backward},
    cases=_cases,
    # On earlier GPUs, FlashAttention's own kernel uses all that the hardware has.
    runs_on=lambda capability: capability == (9, 0),
    needs_triton=True,
    variant_of=_variant_of,
    typical={
        "head_size": 64,
        "is_grouped": True,
        "causal": True,
        "has_window": True,
        "has_documents": True,
        "has_ends": False,
    },
)
