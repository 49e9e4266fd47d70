"""The plain definition of FlashAttention's variable-length operators, and the cases on which they are checked."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends.cuda.attention import edged_backward, edged_forward
from ftrain.backends.fast_kernel import Case, FastKernel, OnHost, Variant
from ftrain.core.nodes import value

# The queries and keys of each document in two rows. Some have one token, no queries or nothing, and some span tiles.
_DOCUMENTS = [(1, 1), (0, 9), (131, 140), (18, 20), (0, 0), (3, 23), (147, 147), (0, 0), (0, 0)]


def _scores(
    q: Tensor, k: Tensor, cu_seqlens: Tensor, count: Tensor | None, causal: bool, window: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields where each document's queries and keys are among all tokens, and its [heads, queries, keys] scores."""
    if count is not None:
        cu_seqlens = cu_seqlens[:, : int(count) + 1]
    query_starts, key_starts = cu_seqlens.tolist()
    for query_range, key_range in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        queries = slice(*query_range)
        keys = slice(*key_range)
        scores = _by_head(q, queries, q) @ _by_head(k, keys, q).mT * q.shape[3] ** -0.5
        # A document's last query is aligned with its last key.
        behind = torch.arange(-scores.shape[1], 0)[:, None] - torch.arange(-scores.shape[2], 0)
        if causal:
            scores = scores.masked_fill(behind < 0, -torch.inf)
        if window:
            scores = scores.masked_fill(behind >= window, -torch.inf)
        yield queries, keys, scores


def _by_head(x: Tensor, tokens: slice, q: Tensor) -> Tensor:
    """Returns some tokens of [batch, seq, heads, size] as [heads, tokens, size] in fp32, with as many heads as `q`."""
    return x.flatten(0, 1)[tokens].float().repeat_interleave(q.shape[2] // x.shape[2], dim=1).transpose(0, 1)


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, *mask: Any) -> tuple[Tensor, Tensor]:
    y = q.new_zeros(q.shape)
    log_sums = q.new_zeros(q.shape[2], q.shape[0] * q.shape[1], dtype=torch.float32)
    for queries, keys, scores in _scores(q, k, *mask):
        y.flatten(0, 1)[queries] = (scores.softmax(-1) @ _by_head(v, keys, q)).transpose(0, 1)
        log_sums[:, queries] = scores.logsumexp(-1)
    return y, log_sums


def _plain_backward(
    dy: Tensor, y: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor, *mask: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))

    def store(gradient: Tensor, tokens: slice, by_head: Tensor) -> None:
        summed_over_groups = by_head.unflatten(0, (gradient.shape[2], -1)).sum(1)
        gradient.flatten(0, 1)[tokens] = summed_over_groups.transpose(0, 1)

    for queries, keys, scores in _scores(q, k, *mask):
        weights = (scores - log_sums[:, queries, None]).exp()
        d_out = _by_head(dy, queries, q)
        mean = (d_out * _by_head(y, queries, q)).sum(-1, keepdim=True)
        d_scores = weights * (d_out @ _by_head(v, keys, q).mT - mean) * q.shape[3] ** -0.5
        store(dq, queries, d_scores @ _by_head(k, keys, q))
        store(dk, keys, d_scores.mT @ _by_head(q, queries, q))
        store(dv, keys, weights.mT @ d_out)
    return dq, dk, dv


def _variant_of(node: fx.Node) -> Variant:
    arguments: Any = node.args
    q = value(arguments[0])
    return {"dtype": q.dtype, "head_size": q.shape[3]}


def _cases(dtype: torch.dtype, head_size: int) -> Iterator[Case]:
    starts = [[0, *accumulate(lengths)] for lengths in zip(*_DOCUMENTS, strict=True)]
    cu_seqlens = torch.tensor(starts, dtype=torch.int32)
    count = torch.tensor([len(_DOCUMENTS) - 1])
    for kv_heads, causal, window in ((2, True, 0), (4, True, 37), (1, False, 0)):
        q, dy = torch.randn(2, 2, starts[0][-1] // 2, 4, head_size).to(dtype)
        k, v = torch.randn(2, 2, starts[1][-1] // 2, kv_heads, head_size).to(dtype)
        y, log_sums = _plain_forward(q, k, v, cu_seqlens, count, causal, window)
        arguments = (q, k, v, cu_seqlens, OnHost(count), causal, window)
        yield Case(edged_forward, arguments)
        yield Case(edged_backward, (dy, y, log_sums, *arguments))


FLASH_VARLEN = FastKernel(
    name="flash varlen attention",
    definitions={edged_forward: _plain_forward, edged_backward: _plain_backward},
    cases=_cases,
    runs_on=lambda capability: capability >= (8, 0),
    variant_of=_variant_of,
    typical={"head_size": 128},
)
