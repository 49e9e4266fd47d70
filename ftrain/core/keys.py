"""Random numbers as pure functions of a key and an index, so that no mesh can change them.

A key is an int64 tensor. Element i of a key's stream is SplitMix64's output at position key + i.
"""

from hashlib import blake2b

import torch
from torch import Tensor


def seed_of(*names: int | str) -> int:
    """Returns a well-mixed signed 64-bit integer that depends on `names` alone."""
    return int.from_bytes(blake2b(repr(names).encode(), digest_size=8).digest(), "little", signed=True)


def key(*names: int | str, device: torch.device | str = "cpu") -> Tensor:
    """Makes the random key for a seed and any further names, as in `key(0, "noise", step)`.

    Args:
        *names: Integers and strings. The same ones in the same order always give the same key.
        device: Where the key is made.

    Returns:
        An int64 scalar.
    """
    return torch.full((), seed_of(*names), dtype=torch.int64, device=device)


def _xorshift(bits: Tensor, shift: int) -> Tensor:
    # The mask turns int64's arithmetic shift into a logical one.
    return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))


def fold(key: Tensor, index: Tensor | int | str) -> Tensor:
    """Derives an independent key for each index. A key can also be used as 64 random bits.

    Args:
        key: int64 keys of any shape, such as a piece's [batch].
        index: An integer, a string, or a tensor of integers that broadcasts against `key`.

    Returns:
        int64 keys, in the broadcast shape of `key` and `index`.
    """
    if isinstance(index, str):
        index = seed_of(index)
    bits = (key + index) * (0x9E3779B97F4A7C15 - (1 << 64))
    bits = _xorshift(bits, 30) * (0xBF58476D1CE4E5B9 - (1 << 64))
    bits = _xorshift(bits, 27) * (0x94D049BB133111EB - (1 << 64))
    return _xorshift(bits, 31)


def signed_uniform(key: Tensor, index: Tensor) -> Tensor:
    """Draws one uniform random value for each index.

    Args:
        key: int64 keys of any shape.
        index: Integers that broadcast against `key`. The same key and index always give the same value.

    Returns:
        fp32 values strictly between -1 and 1, in the broadcast shape of `key` and `index`.
    """
    return ((fold(key, index) >> 40).to(torch.int32).float() + 0.5) * 2.0**-23
