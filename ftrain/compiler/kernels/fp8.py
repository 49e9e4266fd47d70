"""A linear layer whose three products run in fp8, each operand scaled to fill the format's range."""

from typing import Any

import torch
from torch import Tensor

from ftrain.core.torch_internals import scaled_product

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def _quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # A power of two loses nothing when it scales, so the rounding hardly depends on which shard set it.
    largest = torch.finfo(dtype).max
    scale = torch.exp2(torch.log2(x.abs().amax().float().clamp(min=1e-12) / largest).ceil())
    return (x.float() / scale).clamp(-largest, largest).to(dtype), scale


def _product(a: Tensor, a_format: torch.dtype, b: Tensor) -> Tensor:
    (left, left_scale), (right, right_scale) = _quantize(a, a_format), _quantize(b, _VALUES)
    aligned = all(size % 16 == 0 for size in (*a.shape, *b.shape))
    if a.is_cuda and aligned and torch.cuda.get_device_capability(a.device) >= (8, 9):
        return scaled_product(left.contiguous(), right.T.contiguous().T, (left_scale, right_scale), a.dtype)
    # The emulation: the same operands, and the same fp32 accumulation.
    return ((left.float() @ right.float()) * (left_scale * right_scale)).to(a.dtype)


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, _VALUES, weight.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _product(dy, _GRADIENTS, weight), _product(dy.T, _GRADIENTS, x)
