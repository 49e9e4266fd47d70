"""Cuts the chain of pieces into pipeline stages of nearly equal cost."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np


def cut(costs: Sequence[float], count: int) -> tuple[range, ...]:
    """Returns the pieces of each of `count` stages, as consecutive and non-empty ranges.

    It minimizes the sum of the stages' costs to the fourth power, which holds down the slowest and evens out the rest.
    """
    if count == 1:
        return (range(len(costs)),)
    ends = np.concatenate([[0.0], np.cumsum(costs)]) / (sum(costs) or 1)
    order = np.arange(len(ends))
    penalty = np.where(order[:, None] < order, (ends - ends[:, None]) ** 4, np.inf)
    best, starts = penalty[0], []
    for _ in range(count - 1):
        options = best[:, None] + penalty
        starts.append(options.argmin(0))
        best = options.min(0)
    cuts = [len(costs)]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return tuple(range(a, b) for a, b in pairwise([0, *reversed(cuts)]))
