"""Dropout whose mask depends on the key and an element's place in its row, and on nothing else."""

import torch
from torch import Tensor

from ftrain.core import keys
from ftrain.core.box import Box
from ftrain.primitives.positions import positions


def dropout(x: Tensor, rate: float, key: Tensor | None, name: str = "dropout") -> Tensor:
    """Zeroes a random share of the elements, and scales up the rest.

    Args:
        x: [batch, seq, ...] or [batch, features].
        rate: The share to drop.
        key: The piece's key. None, as in evaluation, drops nothing.
        name: Tells apart the uses within one piece, each of which needs its own.

    Returns:
        A tensor like `x`.
    """
    if rate == 0 or key is None:
        return x
    features = Box.whole(x.shape[2:])
    places = positions(x)
    index = places.reshape(*places.shape, *[1] * (x.ndim - 2)) * features.numel
    index = index + features.indices(features.sizes, index.device)
    draws = keys.signed_uniform(keys.fold(key, name).reshape(-1, *[1] * (x.ndim - 1)), index)
    return x * torch.where(draws >= 2 * rate - 1, 1 / (1 - rate), 0.0).to(x.dtype)
