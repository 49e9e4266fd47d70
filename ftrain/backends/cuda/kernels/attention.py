"""FlashAttention's algorithm under any mask of `AttentionOptions`, visiting only the blocks that a table lists.

Tensors are [batch, seq, heads, size]. The backward pass is two kernels, one for the queries and one for the keys and
values, so no gradient is summed by atomics and every run gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ftrain.backends.cuda.block_masks import BLOCK, BlockMask
from ftrain.backends.cuda.kernels import OPTIONS

_LOG2_E = tl.constexpr(1.4426950408889634)


class Tiling(NamedTuple):
    warps: int
    stages: int


TILINGS = {"forward": Tiling(4, 3), "queries": Tiling(4, 3), "keys": Tiling(4, 3)}


@triton.jit
def _tile(base, block, count, STRIDE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the addresses of one head's vectors in a block of positions, and which of them exist."""
    positions = tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    # Only the block's start needs 64 bits, which spares registers.
    start = base + tl.cast(block, tl.int64) * (BLOCK * STRIDE)
    return start + (positions * STRIDE + dims), (positions < count - block * BLOCK) & (dims < SIZE)


@triton.jit
def _load(base, block, count, STRIDE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    at, exists = _tile(base, block, count, STRIDE, SIZE, BLOCK)
    return tl.load(at, exists, 0.0)


@triton.jit
def _store(values, base, block, count, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    at, exists = _tile(base, block, count, STRIDE, SIZE, values.shape[0])
    tl.store(at, values.to(base.dtype.element_ty), exists)


@triton.jit
def _label(labels, row, positions, keys):
    """Returns the documents or the ends at some positions of a row."""
    if labels is None:
        return positions
    else:
        return tl.load(labels + row * keys + positions, positions < keys, 0)


@triton.jit
def _is_visible(
    query, key, query_document, key_document, key_end, keys,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, HAS_DOCUMENTS: tl.constexpr, HAS_ENDS: tl.constexpr,
):  # fmt: skip
    """Compares positions and labels, which are laid along different axes."""
    is_visible = key <= query if CAUSAL else (key < keys) & (query >= 0)
    if WINDOW > 0:
        is_visible &= query < key + WINDOW
    if HAS_DOCUMENTS:
        is_visible &= query_document == key_document
    if HAS_ENDS:
        is_visible &= query < tl.maximum(key_end, key + 1)
    return is_visible


@triton.jit
def _blocks(table, row, block):
    """Returns the range of blocks that `block` meets, and the range of those which need no mask."""
    entry = table + (row * tl.num_programs(1) + block) * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def attention_forward(
    q, k, v, y, log_sums, documents, ends, table, queries, keys, offset,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    # Under a causal mask, the last queries have the most work, so they start first.
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    row = tl.program_id(2).to(tl.int64)
    KV_HEADS: tl.constexpr = HEADS // GROUP
    SCALE: tl.constexpr = SIZE**-0.5 * _LOG2_E
    q_start = (row * queries * HEADS + head) * SIZE
    k_start = (row * keys * KV_HEADS + head // GROUP) * SIZE

    query_ids = block * BLOCK + tl.arange(0, BLOCK)
    query_documents = _label(documents, row, offset + query_ids, keys)
    q_tile = _load(q + q_start, block, queries, HEADS * SIZE, SIZE, BLOCK)
    peak = tl.full((BLOCK,), -1e30, tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    weighted = tl.zeros(q_tile.shape, tl.float32)
    first, stop, first_whole, stop_whole = _blocks(table, row, block)
    for key_block in range(first, stop):
        key_ids = key_block * BLOCK + tl.arange(0, BLOCK)
        key_documents = _label(documents, row, key_ids, keys)
        key_ends = _label(ends, row, key_ids, keys)
        k_tile = _load(k + k_start, key_block, keys, KV_HEADS * SIZE, SIZE, BLOCK)
        v_tile = _load(v + k_start, key_block, keys, KV_HEADS * SIZE, SIZE, BLOCK)
        scores = tl.dot(q_tile, k_tile.T)
        if key_block < first_whole or key_block >= stop_whole:
            is_visible = _is_visible(
                offset + query_ids[:, None], key_ids[None, :], query_documents[:, None], key_documents[None, :],
                key_ends[None, :], keys, CAUSAL, WINDOW, documents is not None, ends is not None,
            )  # fmt: skip
            scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v_tile.dtype), v_tile, weighted * decay[:, None])
        peak = new_peak

    # Every query sees itself, so only those past the end have a total of 0.
    total = tl.where(query_ids < queries, total, 1.0)
    _store(weighted * (1 / total)[:, None], y + q_start, block, queries, HEADS * SIZE, SIZE)
    log_sum = (peak + tl.log2(total)) / _LOG2_E
    tl.store(log_sums + (row * HEADS + head) * queries + query_ids, log_sum, query_ids < queries)


@triton.jit
def attention_query_gradients(
    q, k, v, y, dy, dq, log_sums, means, documents, ends, table, queries, keys, offset,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    row = tl.program_id(2).to(tl.int64)
    KV_HEADS: tl.constexpr = HEADS // GROUP
    SCALE: tl.constexpr = SIZE**-0.5 * _LOG2_E
    q_start = (row * queries * HEADS + head) * SIZE
    k_start = (row * keys * KV_HEADS + head // GROUP) * SIZE

    query_ids = block * BLOCK + tl.arange(0, BLOCK)
    query_documents = _label(documents, row, offset + query_ids, keys)
    q_tile = _load(q + q_start, block, queries, HEADS * SIZE, SIZE, BLOCK)
    dy_tile = _load(dy + q_start, block, queries, HEADS * SIZE, SIZE, BLOCK)
    y_tile = _load(y + q_start, block, queries, HEADS * SIZE, SIZE, BLOCK)
    # The softmax's gradient takes this mean off that of each weight. The other kernel needs it too.
    mean = tl.sum(dy_tile.to(tl.float32) * y_tile.to(tl.float32), 1)
    by_query = (row * HEADS + head) * queries + query_ids
    tl.store(means + by_query, mean, query_ids < queries)
    log_sum = tl.load(log_sums + by_query, query_ids < queries, 0.0) * _LOG2_E

    dq_tile = tl.zeros(q_tile.shape, tl.float32)
    first, stop, first_whole, stop_whole = _blocks(table, row, block)
    for key_block in range(first, stop):
        key_ids = key_block * BLOCK + tl.arange(0, BLOCK)
        key_documents = _label(documents, row, key_ids, keys)
        key_ends = _label(ends, row, key_ids, keys)
        k_tile = _load(k + k_start, key_block, keys, KV_HEADS * SIZE, SIZE, BLOCK)
        v_tile = _load(v + k_start, key_block, keys, KV_HEADS * SIZE, SIZE, BLOCK)
        scores = tl.dot(q_tile, k_tile.T)
        d_weights = tl.dot(dy_tile, v_tile.T)
        weights = tl.exp2(scores * SCALE - log_sum[:, None])
        if key_block < first_whole or key_block >= stop_whole:
            is_visible = _is_visible(
                offset + query_ids[:, None], key_ids[None, :], query_documents[:, None], key_documents[None, :],
                key_ends[None, :], keys, CAUSAL, WINDOW, documents is not None, ends is not None,
            )  # fmt: skip
            weights = tl.where(is_visible, weights, 0.0)
        d_scores = weights * (d_weights - mean[:, None])
        dq_tile = tl.dot(d_scores.to(k_tile.dtype), k_tile, dq_tile)
    _store(dq_tile * SIZE**-0.5, dq + q_start, block, queries, HEADS * SIZE, SIZE)


@triton.jit
def attention_key_gradients(
    q, k, v, dy, dk, dv, log_sums, means, documents, ends, table, queries, keys, offset,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)
    block = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64)
    KV_HEADS: tl.constexpr = HEADS // GROUP
    SCALE: tl.constexpr = SIZE**-0.5 * _LOG2_E
    k_start = (row * keys * KV_HEADS + kv_head) * SIZE

    key_ids = block * BLOCK + tl.arange(0, BLOCK)
    key_documents = _label(documents, row, key_ids, keys)
    key_ends = _label(ends, row, key_ids, keys)
    k_tile = _load(k + k_start, block, keys, KV_HEADS * SIZE, SIZE, BLOCK)
    v_tile = _load(v + k_start, block, keys, KV_HEADS * SIZE, SIZE, BLOCK)
    dk_tile = tl.zeros(k_tile.shape, tl.float32)
    dv_tile = tl.zeros(k_tile.shape, tl.float32)
    first, stop, first_whole, stop_whole = _blocks(table, row, block)
    # One loop goes over the blocks of queries, and over the heads that share these keys.
    for step in range(first * GROUP, stop * GROUP):
        query_block = step // GROUP
        head = kv_head * GROUP + step % GROUP
        q_start = (row * queries * HEADS + head) * SIZE
        query_ids = query_block * BLOCK + tl.arange(0, BLOCK)
        query_documents = _label(documents, row, offset + query_ids, keys)
        q_tile = _load(q + q_start, query_block, queries, HEADS * SIZE, SIZE, BLOCK)
        dy_tile = _load(dy + q_start, query_block, queries, HEADS * SIZE, SIZE, BLOCK)
        by_query = (row * HEADS + head) * queries + query_ids
        log_sum = tl.load(log_sums + by_query, query_ids < queries, 0.0) * _LOG2_E
        mean = tl.load(means + by_query, query_ids < queries, 0.0)

        # The keys run down these tiles, and the queries across.
        scores = tl.dot(k_tile, q_tile.T)
        d_weights = tl.dot(v_tile, dy_tile.T)
        weights = tl.exp2(scores * SCALE - log_sum[None, :])
        if query_block < first_whole or query_block >= stop_whole:
            is_visible = _is_visible(
                offset + query_ids[None, :], key_ids[:, None], query_documents[None, :], key_documents[:, None],
                key_ends[:, None], keys, CAUSAL, WINDOW, documents is not None, ends is not None,
            )  # fmt: skip
            weights = tl.where(is_visible, weights, 0.0)
        d_scores = weights * (d_weights - mean[None, :])
        dv_tile = tl.dot(weights.to(dy_tile.dtype), dy_tile, dv_tile)
        dk_tile = tl.dot(d_scores.to(q_tile.dtype), q_tile, dk_tile)
    _store(dk_tile * SIZE**-0.5, dk + k_start, block, keys, KV_HEADS * SIZE, SIZE)
    _store(dv_tile, dv + k_start, block, keys, KV_HEADS * SIZE, SIZE)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, y: Tensor, log_sums: Tensor) -> None:
    """Writes attention's result to `y`, and each query's log-sum-exp to `log_sums`, [batch, heads, seq]."""
    _launch(attention_forward, "forward", (q, k, v, y, log_sums), mask)


def backward(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, y: Tensor, log_sums: Tensor, dy: Tensor, gradients: list[Tensor]
) -> None:
    """Writes the `gradients` of `q`, `k` and `v`."""
    dq, dk, dv = gradients
    means = log_sums.new_empty(log_sums.shape)
    _launch(attention_query_gradients, "queries", (q, k, v, y, dy, dq, log_sums, means), mask)
    _launch(attention_key_gradients, "keys", (q, k, v, dy, dk, dv, log_sums, means), mask)


def _launch(kernel: triton.JITFunction, kind: str, tensors: tuple[Tensor, ...], mask: BlockMask) -> None:
    rows, queries, heads, size = tensors[0].shape
    _, keys, kv_heads, _ = tensors[1].shape
    table = mask.by_keys if kind == "keys" else mask.by_queries
    grid = (kv_heads if kind == "keys" else heads, table.shape[1], rows)
    kernel[grid](
        *tensors,
        mask.documents,
        mask.ends,
        table,
        queries,
        keys,
        mask.offset,
        HEADS=heads,
        GROUP=heads // kv_heads,
        SIZE=size,
        BLOCK=BLOCK,
        CAUSAL=mask.causal,
        WINDOW=mask.window,
        num_warps=TILINGS[kind].warps,
        # A processor should have shared memory for two programs.
        num_stages=TILINGS[kind].stages if size <= 64 else 2,
        **OPTIONS,
    )
