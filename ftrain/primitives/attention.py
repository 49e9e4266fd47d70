"""Attention, with grouped queries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Shard

from ftrain.core.placements import REPLICATED, placement_of
from ftrain.core.primitive import crossing_positions
from ftrain.primitives.masks import AttentionOptions, attend

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering
    from ftrain.generation.decoding import Decoding

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions | None = None, **settings: Any) -> Tensor:
    """Computes softmax attention, by the fastest kernel that the device has for its mask.

    Args:
        q: [batch, seq, heads, head_dim].
        k: [batch, seq, kv_heads, head_dim], where `kv_heads` divides `heads`.
        v: [batch, seq, kv_heads, value_dim].
        options: The mask, scale and cap. By default it is causal.
        **settings: Any of `AttentionOptions`' fields, in place of those in `options`.

    Returns:
        [batch, seq, heads, value_dim].

    Example:
        >>> x = torch.ones(1, 6, 4, 8)
        >>> ft.nn.attention(x, x[:, :, :2], x[:, :, :2], window=3).shape
        torch.Size([1, 6, 4, 8])
    """
    options = replace(options or AttentionOptions(), **settings)
    if options.scale is not None:
        # Scaling the queries works with any kernel, and fuses with the operator that made them.
        q, options = q * (options.scale * q.shape[-1] ** 0.5), replace(options, scale=None)
    return _attention(q, k, v, options)


@crossing_positions
def _attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    return attend(q, k, v, [range(q.shape[1])], options)


attention_primitive = _attention
"""What an interpreter sees of a call of `attention`."""


@_attention.rule("lower")
def _lower(low: "Lowering", q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    return _by_heads(low, partial(_over_rows, low, options), q, k, v)


@_attention.rule("decode")
def _decode(decoding: "Decoding", q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if decoding.documents is None:
            return decoding.attend_to_cache(q, k, v, options)
        return _over_rows(decoding, replace(options, documents=decoding.documents), q, k, decoding.fill_cache(k, v))

    return _by_heads(decoding, kernel, q, k, v)


def _over_rows(low: "Lowering", options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Runs the backend's attention. Under cp, a rank keeps its own queries and all-gathers the keys and values."""
    masks = {name: x for name in ("documents", "ends") if (x := getattr(options, name)) is not None}
    # A kernel's table describes one tensor.
    (only,) = masks.values() if len(masks) == 1 else (None,)
    lister = low.lister(only if only is not None and only.shape == q.shape[:2] else None)
    whole: dict[str, Any] = {name: low.whole_row(low.tp.unwrap(x, REPLICATED)) for name, x in masks.items()}
    spans, options = low.spans(q.shape[1] * low.plan.mesh.cp), replace(options, **whole)
    # Fused kernels want values as wide as the keys, and latent attention's are narrower.
    values, narrower = low.whole_row(v), k.shape[3] - v.shape[3]
    values = F.pad(values, (0, narrower)) if narrower > 0 else values
    y = low.backend.attention(q, low.whole_row(k), values, spans, options, lister)
    return y[..., : v.shape[3]] if narrower > 0 else y


def _by_heads(low: "Lowering", kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Runs `kernel` on this tp rank's heads."""
    tp, split = low.tp, Shard(2) if placement_of(q) == Shard(2) else REPLICATED
    heads, kv_heads = q.shape[2], k.shape[2]
    if split == REPLICATED or kv_heads == heads or kv_heads % tp.size == 0:
        keys, values = tp.local(k, split), tp.local(v, split)
    else:
        # This rank's query heads may end inside a group, so each gets its own copy of the keys and values.
        mine = tp.box(q.shape, split).slices[2]
        keys, values = (tp.shared(x).repeat_interleave(heads // kv_heads, 2)[:, :, mine] for x in (k, v))
    return tp.placed(kernel(tp.local(q, split), keys, values), split, (*q.shape[:3], v.shape[3]))
