"""Which blocks of queries meet which blocks of keys, worked out on the device from the documents themselves."""

from typing import NamedTuple

import torch
from torch import Tensor

from ftrain.primitives.masks import AttentionOptions

BLOCK = 64
"""The number of queries, and of keys, in a block."""


class BlockMask(NamedTuple):
    """A mask of `AttentionOptions` for the queries from `offset` on, with the blocks that a kernel has to visit.

    A table is [batch, blocks, 4]. Each block has the start and the stop of the blocks that it may meet, and then of
    those that it meets whole, and so with no mask. The first range may be too wide, and the second too narrow.
    """

    by_queries: Tensor
    by_keys: Tensor
    documents: Tensor | None
    ends: Tensor | None
    offset: int
    causal: bool
    window: int
    """0 if there is none."""


def block_mask(options: AttentionOptions, rows: int, span: range, keys: int, device: torch.device) -> BlockMask:
    """Returns the mask of the queries at `span` over a row's first `keys`, which include those positions."""
    query_ids = _in_blocks(span, device)
    key_ids = _in_blocks(range(keys), device)
    first_query = query_ids[:, :1]
    last_query = query_ids[:, -1:]
    first_key = key_ids[:, 0]
    last_key = key_ids[:, -1]

    # [batch, query block, key block]: whether some query may see some key, and whether all see all.
    some = torch.ones(rows, len(query_ids), len(key_ids), dtype=torch.bool, device=device)
    every = some & (last_key - first_key == BLOCK - 1)
    if options.causal:
        some = some & (first_key <= last_query)
        every = every & (last_key <= first_query)
    if options.window:
        some = some & (first_query - last_key < options.window)
        every = every & (last_query - first_key < options.window)
    documents = _labels(options.documents, rows, keys)
    if documents is not None:
        lowest, highest = documents[:, query_ids, None].aminmax(dim=2)
        key_lowest, key_highest = documents[:, None, key_ids].aminmax(dim=3)
        some = some & (lowest <= key_highest) & (key_lowest <= highest)
        every = every & (lowest == key_highest) & (key_lowest == highest)
    ends = _labels(options.ends, rows, keys)
    if ends is not None:
        earliest, latest = ends[:, None, key_ids].aminmax(dim=3)
        # A key is seen by its own query, whatever its end.
        some = some & (first_query < torch.maximum(latest, last_key + 1))
        every = every & (last_query < earliest)
    tables = _ranges(some, every), _ranges(some.mT, every.mT)
    return BlockMask(*tables, documents, ends, span.start, options.causal, options.window or 0)


def _in_blocks(span: range, device: torch.device) -> Tensor:
    """Returns the positions of `span` as [blocks, BLOCK]. The last one is repeated to fill its block."""
    blocks = -(-len(span) // BLOCK)
    return (span.start + torch.arange(blocks * BLOCK, device=device)).clamp(max=span.stop - 1).view(blocks, BLOCK)


def _labels(labels: Tensor | None, rows: int, keys: int) -> Tensor | None:
    return None if labels is None else labels[:, :keys].expand(rows, keys).contiguous()


def _ranges(some: Tensor, every: Tensor) -> Tensor:
    count = some.shape[2]
    blocks = torch.arange(count, device=some.device)
    first = torch.where(some, blocks, count).amin(2)
    stop = torch.where(some, blocks + 1, 0).amax(2)
    # Only the first run of whole blocks goes without a mask.
    first_whole = torch.where(every, blocks, count).amin(2)
    stop_whole = torch.where(~every & (blocks > first_whole[..., None]), blocks, count).amin(2)
    return torch.stack([first, stop, first_whole, stop_whole], 2).int().contiguous()
