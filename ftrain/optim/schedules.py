"""Learning rates as functions of the number of updates made so far, which is a tensor."""

from collections.abc import Callable
from math import pi

import torch
from torch import Tensor

Schedule = Callable[[Tensor], Tensor]


def _warm_then_decay(peak: float, warmup: int, start: int, end: int, floor: float, decay: Schedule) -> Schedule:
    def rate(count: Tensor) -> Tensor:
        done = count.float()
        progress = ((done - start) / max(1, end - start)).clamp(0, 1)
        decayed = floor + (1 - floor) * decay(progress)
        return peak * torch.where(done < warmup, ((done + 1) / max(1, warmup)).clamp(max=1), decayed)

    return rate


def constant(peak: float, warmup: int = 0) -> Schedule:
    """Rises in a line to `peak`, which update number `warmup` uses, and stays there."""
    return _warm_then_decay(peak, warmup, warmup, warmup, 1.0, torch.ones_like)


def linear(peak: float, steps: int, warmup: int = 0, floor: float = 0.0) -> Schedule:
    """Warms up, then falls in a line towards `floor * peak` at `steps`."""
    return _warm_then_decay(peak, warmup, warmup, steps, floor, lambda t: 1 - t)


def cosine(peak: float, steps: int, warmup: int = 0, floor: float = 0.0) -> Schedule:
    """Warms up, then follows half a cosine towards `floor * peak` at `steps`."""
    return _warm_then_decay(peak, warmup, warmup, steps, floor, lambda t: (1 + torch.cos(pi * t)) / 2)


def wsd(peak: float, steps: int, warmup: int = 0, floor: float = 0.0, decay: float = 0.2) -> Schedule:
    """Warms up, stays at `peak`, and falls in a line over the last `decay` share of the steps."""
    return _warm_then_decay(peak, warmup, max(warmup, round(steps * (1 - decay))), steps, floor, lambda t: 1 - t)
