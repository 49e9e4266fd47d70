"""Attention and positions: the two ways in which a token may know of the others in its row."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.primitive import primitive

QUERY_BLOCK = 512
"""A mask covers at most this many queries, so that none is ever seq x seq for a long row."""


@primitive
def positions(x: Tensor, limit: int | None = None) -> Tensor:
    """[seq]: the place in its row of each token of [batch, seq, ...]. Rows past `limit` are refused."""
    if limit is not None and x.shape[1] > limit:
        raise UserError(f"Rows have {x.shape[1]} tokens, but the model has {limit} positions. Shorten them.")
    return torch.arange(x.shape[1], device=x.device)


@primitive
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """Attention over [batch, seq, heads, head_dim]; `k` and `v` may have fewer heads.

    A query sees the keys less than `window` behind it that share its number in `documents` [batch, seq].
    """
    return attend(q, k, v, [range(q.shape[1])], causal, window, documents)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Sequence[range],
    causal: bool,
    window: int | None,
    documents: Tensor | None,
) -> Tensor:
    """`attention` for the queries at the positions in `spans`, against the keys of the whole row."""
    length = k.shape[1]
    if window is not None and window >= length:
        window = None
    if window is None and documents is None and (not causal or list(spans) == [range(length)]):
        return _fused(q, k, v, None, causal)

    blocks = [span[i : i + QUERY_BLOCK] for span in spans for i in range(0, len(span), QUERY_BLOCK)]
    outputs = []
    for block, queries in zip(blocks, q.split([len(block) for block in blocks], dim=1), strict=True):
        seen = slice(max(0, block.start - window + 1) if window else 0, block.stop if causal else length)
        at = torch.arange(block.start, block.stop, device=q.device)
        behind = at[:, None] - torch.arange(seen.start, seen.stop, device=q.device)
        mask = (behind >= (0 if causal else -length)) & (behind < (window or length))
        if documents is not None:
            mask = mask & (
                documents[:, None, block.start : block.stop, None] == documents[:, None, None, seen]
            )
        outputs.append(_fused(queries, k[:, seen], v[:, seen], mask, False))
    return torch.cat(outputs, dim=1)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if mask is not None:
        # CUDA's only fused kernel that takes a mask has no grouped queries.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    q, k, v = (rearrange(x, "batch seq heads dim -> batch heads seq dim") for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    return rearrange(y, "batch heads seq dim -> batch seq heads dim")
