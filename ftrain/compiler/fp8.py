"""A linear layer whose three matmuls run in fp8, each operand scaled once to fill the format's range."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ftrain.backends import Backend
from ftrain.core.nodes import EARLY, PREPARED, noting

_VALUES = torch.float8_e4m3fn
_GRADIENTS = torch.float8_e5m2


def fp8_linear(backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
    columns = prod(weight.shape[-inputs:])
    y = _Fp8Linear.apply(backend, x.to(weight.dtype).reshape(-1, columns), weight.reshape(-1, columns))
    y = y.reshape(*x.shape[:-inputs], *weight.shape[:-inputs])
    return y if bias is None else y + bias


def _quantize(backend: Backend, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns a matrix in fp8, and the scale that gives it back its size."""
    # Taken row by row, the maximum runs over the same loops as the kernel that writes `x`, and so joins that kernel.
    peak = x.abs().amax(1).amax().float().clamp(min=1e-12)
    # A power of two loses nothing when it scales, so the rounding hardly depends on which shard set it.
    largest = torch.finfo(dtype).max
    scale = torch.exp2(torch.log2(peak / largest).ceil())
    scaled = (x.float() * scale.reciprocal()).clamp(-largest, largest)
    return backend.to_fp8(scaled, dtype).contiguous(), scale


class _Fp8Linear(torch.autograd.Function):
    """An fp8 matmul for autograd. Operands must be contiguous along the summed axis, so each is transposed once."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Tensor) -> Tensor:
        with noting(PREPARED, True):
            fp8_weight, weight_scale = _quantize(backend, weight, _VALUES)
            transposed_weight = fp8_weight.T.contiguous()
        fp8_x, x_scale = _quantize(backend, x, _VALUES)
        # The kernel that quantizes `x` writes this too, so nothing has to read it again.
        with noting(EARLY, True):
            transposed_x = fp8_x.T.contiguous()
        ctx.backend = backend
        ctx.save_for_backward(transposed_x, x_scale, transposed_weight, weight_scale)
        return backend.scaled_product(fp8_x, fp8_weight, (x_scale, weight_scale), x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, Tensor]:
        backend = ctx.backend
        transposed_x, x_scale, transposed_weight, weight_scale = ctx.saved_tensors
        fp8_dy, dy_scale = _quantize(backend, dy, _GRADIENTS)
        dx = backend.scaled_product(fp8_dy, transposed_weight, (dy_scale, weight_scale), dy.dtype)
        d_weight = backend.scaled_product(fp8_dy.T.contiguous(), transposed_x, (dy_scale, x_scale), dy.dtype)
        return None, dx, d_weight
