"""Rotary position embeddings, pairing feature i with i + head_dim / 2 as Hugging Face does."""

from dataclasses import dataclass
from math import pi

import torch
from einops import rearrange
from torch import Tensor


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's scaling of rotary frequencies: slow ones are divided, fast ones kept, and those between blended.

    Args:
        factor: What the slow frequencies are divided by.
        low: A frequency is slow if it makes at most this many turns in `context` positions.
        high: A frequency is fast if it makes at least this many.
        context: The context length that the model had before it was extended.
    """

    factor: float = 8.0
    low: float = 1.0
    high: float = 4.0
    context: int = 8192


def rotary(x: Tensor, positions: Tensor, base: float = 1e4, scaling: RopeScaling | None = None) -> Tensor:
    """Turns each pair of features by an angle that grows with the position. Angles are computed in fp32.

    Args:
        x: Queries or keys, [batch, seq, heads, head_dim].
        positions: [seq] or [batch, seq], from `ft.nn.positions`.
        base: The longest wavelength, over 2 pi.
        scaling: How to stretch the wavelengths for a longer context.

    Returns:
        A tensor like `x`.
    """
    size = x.shape[-1]
    frequencies = 1 / base ** (torch.arange(0, size, 2, device=positions.device).float() / size)
    if scaling:
        turns = scaling.context * frequencies / (2 * pi)
        kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = rearrange(positions.float(), "... seq -> ... seq 1 1") * frequencies
    cos, sin = angles.cos(), angles.sin()
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
