"""Normalization over the last dimension, with its statistics in fp32."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Divides by the root mean square of the last dimension, and multiplies by a weight.

    Args:
        x: [..., size].
        weight: [size], or None for none.
        eps: Added to the mean square.

    Returns:
        A tensor of `x`'s shape, in the weight's dtype if there is one.
    """
    wide = x.float()
    normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    return normed.to(x.dtype) if weight is None else normed.to(weight.dtype) * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Gives the last dimension a mean of 0 and a variance of 1, and then applies a weight and a bias.

    Args:
        x: [..., size].
        weight: [size].
        bias: [size].
        eps: Added to the variance.

    Returns:
        A tensor of `x`'s shape, in the weight's dtype.
    """
    wide = x.float()
    return rms_norm(wide - wide.mean(-1, keepdim=True), weight, eps) + bias
