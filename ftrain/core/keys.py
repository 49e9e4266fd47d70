"""Random numbers as pure functions of a key and an index, so that no mesh can change them.

A key is an int64 tensor. Element i of a key's stream is SplitMix64's output at position key + i.
"""

from hashlib import blake2b

import torch
from torch import Tensor


def seed_of(*names: int | str) -> int:
    """A well-mixed signed 64-bit integer that depends on `names` alone."""
    return int.from_bytes(blake2b(repr(names).encode(), digest_size=8).digest(), "little", signed=True)


def key(*names: int | str, device: torch.device | str = "cpu") -> Tensor:
    """The key for a seed and any further names: `key(0, "noise", step)`."""
    return torch.full((), seed_of(*names), dtype=torch.int64, device=device)


def _xorshift(bits: Tensor, shift: int) -> Tensor:
    # The mask turns int64's arithmetic shift into a logical one.
    return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))


def fold(key: Tensor, index: Tensor | int | str) -> Tensor:
    """An independent key for each `index`, which broadcasts. Keys also serve as 64 random bits."""
    if isinstance(index, str):
        index = seed_of(index)
    bits = (key + index) * (0x9E3779B97F4A7C15 - (1 << 64))
    bits = _xorshift(bits, 30) * (0xBF58476D1CE4E5B9 - (1 << 64))
    bits = _xorshift(bits, 27) * (0x94D049BB133111EB - (1 << 64))
    return _xorshift(bits, 31)


def signed_uniform(key: Tensor, index: Tensor) -> Tensor:
    """Uniform fp32 values strictly inside (-1, 1), one for each index."""
    return ((fold(key, index) >> 40).to(torch.int32).float() + 0.5) * 2.0**-23
