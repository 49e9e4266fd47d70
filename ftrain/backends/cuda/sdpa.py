"""torch's `scaled_dot_product_attention` on a GPU, kept away from its quadratic kernel and from unchecked ones."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from ftrain.backends.checking.comparing import with_gradients
from ftrain.backends.fast_kernel import Capability, Case, FastKernel, Variant
from ftrain.core.nodes import aten, value

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The memory-efficient kernel needs rows of a multiple of 16 bytes.
_ALIGNMENT = 8


def kernels_allowed(cudnn: bool) -> AbstractContextManager:
    """Returns a context in which torch chooses among these kernels, the fastest first."""
    kernels = [SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN] if cudnn else _WITHOUT_CUDNN
    return sdpa_kernel(list(kernels), set_priority=True)


def flash_takes(capability: Capability, dtype: torch.dtype, head_size: int) -> bool:
    """Returns whether FlashAttention has a forward and a backward kernel for such heads."""
    if capability < (8, 0) or dtype.itemsize != 2:
        return False
    # torch rules these sizes out on the GPUs that have less shared memory than an A100.
    has_small_shared_memory = capability[0] == 12 or (8, 0) < capability < (9, 0)
    return head_size <= 256 and not (has_small_shared_memory and 192 < head_size <= 224)


def efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dtype: torch.dtype, **options: Any
) -> Tensor:
    """Computes attention in `dtype`, on operands that the memory-efficient kernel takes.

    Given grouped queries, unaligned heads or an emulated dtype, torch would silently hold all scores instead.
    """
    if dtype == q.dtype:
        return _ungrouped_and_aligned(q, k, v, mask, **options)
    if mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    with torch.autocast(q.device.type, enabled=False):
        return _ungrouped_and_aligned(q.to(dtype), k.to(dtype), v.to(dtype), mask, **options).to(q.dtype)


def _ungrouped_and_aligned(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    head_size = q.shape[-1]
    value_size = v.shape[-1]
    if options.pop("enable_gqa", False):
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
    is_padded = head_size % _ALIGNMENT != 0 or value_size % _ALIGNMENT != 0
    if is_padded:
        q, k, v = (F.pad(x, (0, -x.shape[-1] % _ALIGNMENT)) for x in (q, k, v))
        if options.get("scale") is None:
            options["scale"] = head_size**-0.5
    with kernels_allowed(cudnn=False):
        y = F.scaled_dot_product_attention(q, k, v, mask, **options)
    return y[..., :value_size] if is_padded else y


def _variant_of(node: fx.Node) -> Variant:
    arguments: Any = node.args
    q = value(arguments[0])
    k = value(arguments[1])
    return {
        "dtype": q.dtype,
        "head_size": q.shape[3],
        "grouped": q.shape[1] != k.shape[1],
        "causal": any(argument is True for argument in arguments[6:7]),
    }


def _fastest(causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with kernels_allowed(cudnn=True):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _by_definition(causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ keys.mT * q.shape[3] ** -0.5
    if causal:
        is_later = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_later, -torch.inf)
    return (scores.softmax(-1) @ values).to(q.dtype)


def _cases(dtype: torch.dtype, head_size: int, grouped: bool, causal: bool) -> Iterator[Case]:
    """Each shape takes cuDNN a compilation, so there is one: its length ends inside a tile, where cuDNN has erred."""
    heads = 4
    kv_heads = 2 if grouped else heads
    tensors = []
    for count in (heads, heads, kv_heads, kv_heads):
        tensors.append(torch.randn(2, 200, count, head_size).to(dtype).transpose(1, 2))
    fast = partial(with_gradients, partial(_fastest, causal))
    plain = partial(with_gradients, partial(_by_definition, causal))
    # The backward pass reads the rounded output, which alone puts a row of dq off by over 1% in bf16.
    yield Case(fast, tuple(tensors), plain, tolerance=5 * torch.finfo(dtype).eps)


CUDNN_ATTENTION = FastKernel(
    name="cuDNN attention",
    cases=_cases,
    runs_on=lambda capability: capability >= (8, 0),
    called_by=[aten._scaled_dot_product_cudnn_attention.default],
    variant_of=_variant_of,
    typical={"head_size": 128, "grouped": True, "causal": True},
)
