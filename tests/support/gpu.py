"""The CUDA backend on CPU tensors: its traces, its collectives over gloo, its Triton kernel in the interpreter.

torch's operators that exist only for CUDA get CPU kernels here, written from their documentation. They refuse what
the real ones refuse.
"""

import os
from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch

from ftrain.backends.cpu import Cpu
from ftrain.backends.cuda import Cuda

INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"
ON_A_CARD = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
_NARROW = (torch.bfloat16, torch.float16)

if INTERPRETS:
    import tests.support.interpreter  # noqa: F401


@dataclass(frozen=True, kw_only=True)
class GpuOnCpu(Cuda):
    device: str = "cpu"
    head_logits: int = 1 << 13
    """Small, so that a test's rows are several chunks."""
    has_triton: bool = INTERPRETS
    """The interpreter takes 5 ms for a row of logits."""

    take_device, transport, pinned, moment, gauges = Cpu.take_device, Cpu.transport, Cpu.pinned, Cpu.moment, Cpu.gauges

    def update_options(self):
        """They are for Triton's kernels."""
        return {}

    def free_memory(self):
        return 1 << 40

    def capturer(self):
        """Graphs are tested on the pretend GPU."""
        return None


def _wide_mm(a, b, dtype):
    assert a.dtype == b.dtype in _NARROW and dtype == torch.float32
    return a.float() @ b.float()


def _wide_addmm(total, a, b, dtype, *, beta=1, alpha=1, out):
    assert total.dtype == out.dtype == dtype and out.shape == (len(a), b.shape[1])
    # With a beta of 0 the total is not read, so that it may hold NaN.
    return out.copy_((beta * total if beta else 0) + alpha * _wide_mm(a, b, dtype))


def _scaled_mm(a, b, a_scales, a_recipe, a_swizzle, b_scales, b_recipe, b_swizzle, bias, dtype, *_):
    assert a.is_contiguous() and b.T.is_contiguous() and a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert a.itemsize == b.itemsize == 1 and not a.dtype == b.dtype == torch.float8_e5m2
    assert all(x.dtype == torch.float32 and x.numel() == 1 for x in (*a_scales, *b_scales))
    return (a.float() @ b.float() * a_scales[0] * b_scales[0]).to(dtype)


def _flash_weights(q, k, q_edges, k_edges, most_q, most_k, is_causal, left, right):
    """For each document that has queries: where those and its keys are, and its scores."""
    assert q.dtype == k.dtype in _NARROW and q.shape[2] % 8 == 0 and q.shape[1] % k.shape[1] == 0 and most_q > 1
    for edges, x, most in ((q_edges, q, most_q), (k_edges, k, most_k)):
        assert edges.dtype == torch.int32 and edges.is_contiguous() and x.stride(2) == 1
        assert (edges[0], edges[-1]) == (0, len(x)) and 0 <= edges.diff().min() <= edges.diff().max() <= most
    right = 0 if is_causal else right
    for (a, b), (c, d) in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
        if a < b:
            keys = k[c:d].float().repeat_interleave(q.shape[1] // k.shape[1], 1)
            # A document's last query is aligned with its last key.
            ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - (d - c - (b - a))
            hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
            scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), keys) * q.shape[2] ** -0.5
            yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -torch.inf)


def _flash_forward(q, k, v, *rest, window_size_left, window_size_right, scale=None):
    *layout, dropout, is_causal, debug = rest
    assert not dropout and not debug and scale is None
    y, log_sums = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for own, seen, scores in _flash_weights(q, k, *layout, is_causal, window_size_left, window_size_right):
        values = v[seen].float().repeat_interleave(q.shape[1] // k.shape[1], 1)
        y[own], log_sums[:, own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)
    return y, log_sums, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _flash_backward(dy, q, k, v, y, log_sums, *rest, window_size_left, window_size_right, scale=None):
    *layout, dropout, is_causal, _, _ = rest
    assert not dropout and scale is None
    dq, dk, dv, group = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v), q.shape[1] // k.shape[1]
    for own, seen, scores in _flash_weights(q, k, *layout, is_causal, window_size_left, window_size_right):
        weights, d_out = (scores - log_sums[:, own, None]).exp(), dy[own].float()
        keys, values = (x[seen].float().repeat_interleave(group, 1) for x in (k, v))
        d_weights = torch.einsum("qhd,khd->hqk", d_out, values) - (d_out * y[own]).sum(-1).T[..., None]
        d_scores = weights * d_weights * q.shape[2] ** -0.5
        dq[own] = torch.einsum("hqk,khd->qhd", d_scores, keys)
        dk[seen] = torch.einsum("hqk,qhd->khd", d_scores, q[own].float()).unflatten(1, (-1, group)).sum(2)
        dv[seen] = torch.einsum("hqk,qhd->khd", weights, d_out).unflatten(1, (-1, group)).sum(2)
    return dq, dk, dv


_library = torch.library.Library("aten", "IMPL")
for _name, _kernel in {
    "mm.dtype": _wide_mm,
    "addmm.dtype_out": _wide_addmm,
    "_scaled_mm_v2": _scaled_mm,
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
}.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", "CPU"):
        _library.impl(_name, _kernel, "CPU")
