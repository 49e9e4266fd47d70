"""Attention and positions: the two ways in which a token may know of the others in its row."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.primitive import primitive

QUERY_BLOCK = 512
"""A mask covers at most this many queries, so that none is ever seq x seq for a long row."""


@primitive
def positions(x: Tensor, limit: int | None = None, documents: Tensor | None = None) -> Tensor:
    """[seq]: the place in its row of each token of [batch, seq, ...]. Rows past `limit` are refused.

    With `documents`, it is [batch, seq], and starts again wherever their number changes.
    """
    if limit is not None and x.shape[1] > limit:
        raise UserError(f"Rows have {x.shape[1]} tokens, but the model has {limit} positions. Shorten them.")
    places = torch.arange(x.shape[1], device=x.device)
    if documents is None:
        return places
    return places - torch.where(documents != documents.roll(1, 1), places, 0).cummax(1).values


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
    if not needs_mask(spans, length, causal, window, documents):
        return _fused(q, k, v, None, causal)

    blocks = list(query_blocks(spans, QUERY_BLOCK, length, causal, window))
    outputs = []
    for (block, seen), queries in zip(blocks, q.split([len(block) for block, _ in blocks], dim=1), strict=True):
        keys, values = (x[:, seen.start : seen.stop] for x in (k, v))
        outputs.append(_fused(queries, keys, values, visible(block, seen, causal, window, documents, q.device), False))
    return torch.cat(outputs, dim=1)


def needs_mask(spans: Sequence[range], length: int, causal: bool, window: int | None, documents: Tensor | None) -> bool:
    return (window or length) < length or documents is not None or (causal and list(spans) != [range(length)])


def query_blocks(
    spans: Sequence[range], size: int, length: int, causal: bool, window: int | None
) -> Iterator[tuple[range, range]]:
    """The positions of up to `size` queries, and of the keys that any of them may see."""
    for block in (span[start : start + size] for span in spans for start in range(0, len(span), size)):
        yield (
            block,
            range(max(0, block.start - window + 1) if window else 0, block.stop if causal else length),
        )


def keys_seen(length: int, causal: object, window: object) -> float:
    """The mean number of keys that a query attends to, in a row of `length` that is one document."""
    reach = min(length, window) if isinstance(window, int) and window else length
    return reach * (1 - reach / (2 * length)) if causal else length


def sees(query: Tensor, key: Tensor, length: int, causal: bool, window: int | None) -> Tensor:
    """By their positions alone, in a row of at most `length`."""
    return (query - key >= (0 if causal else -length)) & (query - key < (window or length))


def visible(
    block: range,
    seen: range,
    causal: bool,
    window: int | None,
    documents: Tensor | None,
    device: torch.device,
) -> Tensor:
    """[batch or 1, 1, queries, keys]: whether each query sees each key."""
    queries, keys = (torch.arange(each.start, each.stop, device=device) for each in (block, seen))
    mask = sees(queries[:, None], keys, max(block.stop, seen.stop), causal, window)[None, None]
    if documents is None:
        return mask
    own, other = (documents[:, None, each.start : each.stop] for each in (block, seen))
    return mask & (own[..., :, None] == other[..., None, :])


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if mask is not None:
        # CUDA's only fused kernel that takes a mask has no grouped queries.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    q, k, v = (rearrange(x, "batch seq heads dim -> batch heads seq dim") for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    return rearrange(y, "batch heads seq dim -> batch seq heads dim")
