"""Learning rates as functions of the number of updates made so far, which is a tensor."""

from collections.abc import Callable
from math import pi

import torch
from torch import Tensor

Schedule = Callable[[Tensor], Tensor]
"""A function from the number of updates made so far, a scalar tensor, to the next update's learning rate."""


def _warm_then_decay(peak: float, warmup: int, start: int, end: int, floor: float, decay: Schedule) -> Schedule:
    def rate(count: Tensor) -> Tensor:
        done = count.float()
        progress = ((done - start) / max(1, end - start)).clamp(0, 1)
        decayed = floor + (1 - floor) * decay(progress)
        return peak * torch.where(done < warmup, ((done + 1) / max(1, warmup)).clamp(max=1), decayed)

    return rate


def constant(peak: float, warmup: int = 0) -> Schedule:
    """Makes a learning rate that rises linearly to `peak` and stays there.

    Args:
        peak: The highest rate.
        warmup: The number of warm-up updates. Update n, counted from 1, uses `n / warmup` of the peak.

    Returns:
        A Schedule, to give an optimizer as its `lr`.
    """
    return _warm_then_decay(peak, warmup, warmup, warmup, 1.0, torch.ones_like)


def linear(peak: float, steps: int, warmup: int = 0, floor: float = 0.0) -> Schedule:
    """Makes a learning rate that warms up and then falls linearly.

    Args:
        peak: The highest rate.
        steps: The number of updates, the warm-up included, after which the rate is at its floor.
        warmup: The number of warm-up updates. Update n, counted from 1, uses `n / warmup` of the peak.
        floor: The final rate, as a share of `peak`.

    Returns:
        A Schedule, to give an optimizer as its `lr`.
    """
    return _warm_then_decay(peak, warmup, warmup, steps, floor, lambda t: 1 - t)


def cosine(peak: float, steps: int, warmup: int = 0, floor: float = 0.0) -> Schedule:
    """Makes a learning rate that warms up and then falls along half a cosine.

    Args:
        peak: The highest rate.
        steps: The number of updates, the warm-up included, after which the rate is at its floor.
        warmup: The number of warm-up updates. Update n, counted from 1, uses `n / warmup` of the peak.
        floor: The final rate, as a share of `peak`.

    Returns:
        A Schedule, to give an optimizer as its `lr`.

    Example:
        >>> rate = ft.optim.cosine(1.0, steps=110, warmup=10, floor=0.2)
        >>> [round(float(rate(torch.tensor(done))), 2) for done in (0, 9, 60, 110)]
        [0.1, 1.0, 0.6, 0.2]
    """
    return _warm_then_decay(peak, warmup, warmup, steps, floor, lambda t: (1 + torch.cos(pi * t)) / 2)


def wsd(peak: float, steps: int, warmup: int = 0, floor: float = 0.0, decay: float = 0.2) -> Schedule:
    """Makes a warmup-stable-decay learning rate, which warms up, stays at `peak`, and falls linearly at the end.

    Args:
        peak: The highest rate.
        steps: The number of updates, the warm-up included, after which the rate is at its floor.
        warmup: The number of warm-up updates. Update n, counted from 1, uses `n / warmup` of the peak.
        floor: The final rate, as a share of `peak`.
        decay: The share of `steps` over which the rate falls.

    Returns:
        A Schedule, to give an optimizer as its `lr`.
    """
    return _warm_then_decay(peak, warmup, max(warmup, round(steps * (1 - decay))), steps, floor, lambda t: 1 - t)
