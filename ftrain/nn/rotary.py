"""Rotary position embeddings, pairing feature i with i + head_dim / 2 as Hugging Face does."""

from dataclasses import dataclass
from math import ceil, floor, log, pi
from typing import Literal

import torch
from einops import rearrange
from torch import Tensor

from ftrain.core.errors import UserError, unknown


@dataclass(frozen=True)
class RopeScaling:
    """A stretching of rotary wavelengths for a longer context.

    "linear" divides every frequency. "llama3" and "yarn" divide the slow ones, keep the fast ones, and blend the rest.

    Args:
        factor: What the frequencies are divided by.
        low: A frequency is slow if it makes at most this many turns in `context` positions.
        high: A frequency is fast if it makes at least this many. The default is 4, and for YaRN 32.
        context: The context length that the model had before it was extended.
        kind: "llama3", "linear" or "yarn".
        amplitude: What the turned features are multiplied by. The default is 1, and for YaRN `1 + ln(factor) / 10`.
    """

    factor: float = 8.0
    low: float = 1.0
    high: float = 0.0
    context: int = 8192
    kind: Literal["llama3", "linear", "yarn"] = "llama3"
    amplitude: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in (kinds := ("llama3", "linear", "yarn")):
            raise unknown("kind of rope_scaling", self.kind, kinds)
        high, amplitude = (32.0, yarn_gain(self.factor)) if self.kind == "yarn" else (4.0, 1.0)
        vars(self).update(high=self.high or high, amplitude=self.amplitude or amplitude)
        if self.low >= self.high:
            raise UserError(f"rope_scaling's low, {self.low}, must be below its high, {self.high}.")

    def kept(self, frequencies: Tensor, base: float) -> Tensor:
        """Returns the share of each frequency that is not divided."""
        if self.kind == "linear":
            return torch.zeros_like(frequencies)
        if self.kind == "llama3":
            return ((self.context * frequencies / (2 * pi) - self.low) / (self.high - self.low)).clamp(0, 1)
        # YaRN blends by a frequency's number, between those that make `high` and `low` turns.
        count = len(frequencies)
        fast, slow = (count * log(self.context / (2 * pi * turns), base) for turns in (self.high, self.low))
        first, last = max(floor(fast), 0), min(ceil(slow), 2 * count - 1)
        return 1 - ((torch.arange(count, device=frequencies.device) - first) / (last - first or 1e-3)).clamp(0, 1)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """Returns what YaRN multiplies queries and keys by, which keeps attention as sharp in a longer context."""
    return 1 + 0.1 * strength * log(max(1, factor))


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
        kept = scaling.kept(frequencies, base)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = rearrange(positions.float(), "... seq -> ... seq 1 1") * frequencies
    cos, sin = angles.cos(), angles.sin()
    if scaling:
        cos, sin = cos * scaling.amplitude, sin * scaling.amplitude
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
