"""Dropout whose mask depends on the key and an element's place in its row, and on nothing else."""

import torch
from torch import Tensor

from ftrain.core import keys
from ftrain.core.box import Box
from ftrain.nn.attention import positions


def dropout(x: Tensor, rate: float, key: Tensor | None, name: str = "dropout") -> Tensor:
    """`key` is the piece's, one a row; None, as in evaluation, drops nothing. Each use needs its own `name`."""
    if rate == 0 or key is None:
        return x
    features = Box.whole(x.shape[2:])
    index = positions(x).reshape(-1, *[1] * (x.ndim - 2)) * features.numel
    index = index + features.indices(features.sizes, index.device)
    draws = keys.signed_uniform(keys.fold(key, name).reshape(-1, *[1] * (x.ndim - 1)), index)
    return x * torch.where(draws >= 2 * rate - 1, 1 / (1 - rate), 0.0).to(x.dtype)
