"""Attention for accelerators where a mask is needed: FlexAttention, which skips the blocks that no query sees.

torch.compile cannot take a traced FlexAttention, so it is compiled by itself, behind two operators. Its gradient
is public only through autograd, so the backward one repeats the forward pass.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ftrain.compiler.kernels.attention import AttentionKernel
from ftrain.compiler.kernels.registry import operator
from ftrain.core.torch_internals import as_if_called_directly
from ftrain.nn.attention import sees

_BLOCK, _HEAD_SIZES = 128, (16, 32, 64, 128, 256)


@cache
def _compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(fn, dynamic=False)


def _sparse_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, edges: list[int], causal: bool, window: int
) -> Tensor:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    places = torch.cat([torch.arange(*edges[at : at + 2], device=q.device) for at in range(0, len(edges), 2)])
    length, own = k.shape[1], None if documents is None else documents[:, places]

    def mask(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        near = sees(places[query], key, length, causal, window)
        return near if documents is None or own is None else near & (own[row, query] == documents[row, key])

    # In one graph with the attention, Inductor gives the mask strides by which the kernel misreads all rows but one.
    with as_if_called_directly():
        rows = None if documents is None else len(q)
        blocks = _compiled(create_block_mask)(mask, rows, None, len(places), length, q.device)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        y = _compiled(flex_attention)(q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])
    return y.transpose(1, 2).contiguous()


def _sparse_attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Tensor | None,
    edges: list[int],
    causal: bool,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    with as_if_called_directly(), torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        y = _sparse_attention_forward(q, k, v, documents, edges, causal, window)
        dq, dk, dv = torch.autograd.grad(y, (q, k, v), dy)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


sparse_attention_forward = operator(_sparse_attention_forward, lambda q, *_: q.new_empty(q.shape))
sparse_attention_backward = operator(
    _sparse_attention_backward, lambda dy, *rest: tuple(x.new_empty(x.shape) for x in rest[:3])
)


def suits_flex(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.shape[1] % _BLOCK == k.shape[1] % _BLOCK == 0 and q.shape[3] == v.shape[3] in _HEAD_SIZES


def attend_sparsely(
    q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], causal: bool, window: int | None, documents: Tensor | None
) -> Tensor:
    """The same function as `ftrain.nn.attention.attend`."""
    kernel = AttentionKernel(sparse_attention_forward, sparse_attention_backward)
    return kernel(q, k, v, spans, causal, window, documents)
