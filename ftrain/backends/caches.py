"""Operators on a key-value cache, [slots, kv_heads, room, head_dim].

Tracing removes all mutation, so a piece is traced with twins that are declared pure. `CHANGING_TWINS` maps each to the
in-place operator that then replaces it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.backends.operators import operator
from ftrain.backends.tables import Table
from ftrain.primitives.masks import capped_attention

# Each count needs a CUDA graph of its own, so counts are rounded up to a multiple of this.
_GRAIN = 256


@dataclass(frozen=True)
class Reach(Table):
    """A table whose count is the length of the longest row so far, found from its positions. Its entries are unused."""

    dtype: ClassVar = torch.int64
    reads_whole_rows: ClassVar = False
    is_rounded: bool

    def shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return (1,)

    def fill(self, table: np.ndarray, values: np.ndarray) -> int:
        reach = int(values.max()) + 1
        return reach + -reach % _GRAIN if self.is_rounded else reach


def _fill_cache_(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    """Stores each token's key and value. Returns a zero, by which later work can be made to depend on this."""
    for new, cache in ((k, keys), (v, values)):
        cache.transpose(1, 2).index_put_((slots.flatten(), places.flatten()), new.flatten(0, 1))
    return k.new_zeros(())


def _attend_to_cache_(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, places: Tensor, mask: Tensor,
    reach: Tensor, cap: float,
) -> Tensor:  # fmt: skip
    """Stores the key and value of each row's one new token, and attends from that token to the cache.

    The query heads of a group are laid along the sequence dimension, so that no key has to be repeated.
    """
    for new, cache in ((k, keys), (v, values)):
        cache.transpose(1, 2).index_put_((slots.flatten(), places.flatten()), new[:, 0])
    rows, seen = len(q), reach.tolist()[0]
    grouped = q.reshape(rows, k.shape[2], -1, q.shape[3])
    operands = grouped, keys[:rows, :, :seen], values[:rows, :, :seen], mask[..., :seen]
    y = capped_attention(*operands, cap) if cap else F.scaled_dot_product_attention(*operands)
    return y.reshape(*q.shape[:3], -1).contiguous()


def _pair(fn: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    changing = operator(fn, fake, ["keys", "values"])
    CHANGING_TWINS[pure := operator(fn, fake, name=f"{fn.__name__.strip('_')}_in_trace")] = changing
    return pure


CHANGING_TWINS: dict[Any, Any] = {}
fill_cache = _pair(_fill_cache_, lambda k, *_: k.new_empty(()))
attend_to_cache = _pair(_attend_to_cache_, lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]))
