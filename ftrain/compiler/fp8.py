"""A linear layer whose three products run in fp8, each operand scaled once to fill the format's range."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ftrain.backends import Backend
from ftrain.core.nodes import PREPARED, noting

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def fp8_linear(backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
    columns = prod(weight.shape[-inputs:])
    y = _Fp8Linear.apply(backend, x.to(weight.dtype).reshape(-1, columns), weight.reshape(-1, columns))
    y = y.reshape(*x.shape[:-inputs], *weight.shape[:-inputs])
    return y if bias is None else y + bias


def _quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # A power of two loses nothing when it scales, so the rounding hardly depends on which shard set it.
    largest = torch.finfo(dtype).max
    scale = torch.exp2(torch.log2(x.abs().amax().float().clamp(min=1e-12) / largest).ceil())
    return (x.float() / scale).clamp(-largest, largest).to(dtype).contiguous(), scale


class _Fp8Linear(torch.autograd.Function):
    """An fp8 product for autograd. Operands must be contiguous along the summed axis, so backward transposes them."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Tensor) -> Tensor:
        with noting(PREPARED, True):
            narrow_weight, weight_scale = _quantize(weight, _VALUES)
            transposed = narrow_weight.T.contiguous()
        narrow_x, x_scale = _quantize(x, _VALUES)
        ctx.backend = backend
        ctx.save_for_backward(narrow_x, x_scale, transposed, weight_scale)
        return backend.scaled_product(narrow_x, narrow_weight, (x_scale, weight_scale), x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, Tensor]:
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        narrow, scale = _quantize(dy, _GRADIENTS)
        dx = ctx.backend.scaled_product(narrow, weight, (scale, weight_scale), dy.dtype)
        return None, dx, ctx.backend.scaled_product(narrow.T.contiguous(), x.T.contiguous(), (scale, x_scale), dy.dtype)
