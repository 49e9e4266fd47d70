"""Packed rows, windows and cp through FlashAttention's variable-length kernel, which is told where documents end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends.cuda.edges import BranchEdges, BranchKeys, DocumentEdges
from ftrain.backends.operators import Work, attention_work, operator
from ftrain.backends.tables import Lister
from ftrain.core.nodes import value
from ftrain.core.torch_internals import flash_backward, flash_forward
from ftrain.primitives.masks import AttentionOptions

_LARGEST_HEAD = 256


def attend_by_edges(
    q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions, lister: Lister
) -> Tensor | None:
    """Computes what `primitives.masks.attend` does, or returns None where the kernel cannot."""
    length, size, causal = k.shape[1], q.shape[3], options.causal
    window = options.window if options.window and options.window < length else None
    is_narrow = q.itemsize == 2 and q.dtype == k.dtype == v.dtype
    if (
        not is_narrow
        or size % 8
        or size > _LARGEST_HEAD
        or size != v.shape[3]
        or (window and not causal)
        or options.cap
    ):
        return None
    parts = []
    # The kernel aligns a document's last query with its last key, so each span gets the keys up to its own end.
    blocks = list(options.blocks(spans, length, length))
    for (span, seen), queries in zip(blocks, q.split([len(span) for span in spans], 1), strict=True):
        keys, values = k[:, seen.start : seen.stop], v[:, seen.start : seen.stop]
        if options.ends is not None:
            edges: Any = lister(BranchEdges(span))
            if edges is None or (order := lister(BranchKeys(span))) is None:
                return None
            keys, values = (
                x.flatten(0, 1).index_select(0, order.entries.flatten()).unflatten(0, (len(q), -1)) for x in (k, v)
            )
        elif options.documents is None:
            rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
            edges = torch.stack([rows * len(span), rows * len(seen)]), None
        elif (edges := lister(DocumentEdges(span, seen))) is None:
            return None
        operands = (x.contiguous() for x in (queries, keys, values))
        parts.append(_Attention.apply(*operands, *edges, causal, window or 0))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _layout(q: Tensor, k: Tensor, edges: Tensor, count: Tensor | None, causal: bool, window: int) -> tuple[Any, ...]:
    """Returns the kernel's edges, longest lengths and window. Lengths are at least 2, since it takes 1 for decoding."""
    used = edges if count is None else edges[:, : count.tolist()[0] + 1]
    return used[0], used[1], max(2, q.shape[1]), max(2, k.shape[1]), (window - 1, 0 if causal else -1)


def _edged_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, edges: Tensor, count: Tensor | None, causal: bool, window: int
) -> tuple[Tensor, Tensor]:
    layout = _layout(q, k, edges, count, causal, window)
    y, log_sums = flash_forward(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *layout)
    return y.view(q.shape), log_sums


def _edged_attention_backward(
    dy: Tensor, y: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor, edges: Tensor, count: Tensor | None,
    causal: bool, window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    flat = (x.flatten(0, 1) for x in (dy, q, k, v, y))
    dq, dk, dv = flash_backward(*flat, log_sums, *_layout(q, k, edges, count, causal, window))
    return dq.view(q.shape), dk.view(k.shape), dv.view(v.shape)


def _work(node: fx.Node) -> Work:
    """Returns a call's cost as if each row were one document. The backward pass sums the queries' gradient in fp32."""
    arguments: Any = node.args[-7:]
    is_backward, q, keys = node.target is edged_backward, value(arguments[0]), value(arguments[1]).shape[1]
    causal, window = arguments[-2:]
    options = AttentionOptions(causal=causal, window=window or None)
    work = attention_work(q.numel() * options.keys_seen_by_last(q.shape[1], keys), is_backward)
    return work._replace(workspace=4 * q.numel() * is_backward)


edged_forward = operator(
    _edged_attention_forward,
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[2], q.shape[0] * q.shape[1], dtype=torch.float32)),
    work=_work,
)
edged_backward = operator(
    _edged_attention_backward, lambda *given: tuple(x.new_empty(x.shape) for x in given[3:6]), work=_work
)


class _Attention(torch.autograd.Function):
    """The variable-length kernel's forward and backward operators, joined for autograd."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        y, log_sums = edged_forward(q, k, v, *rest)
        ctx.save_for_backward(y, log_sums, q, k, v)
        ctx.rest = rest
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *edged_backward(dy.contiguous(), *ctx.saved_tensors, *ctx.rest), *[None] * len(ctx.rest)
