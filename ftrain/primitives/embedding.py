"""The embedding primitive, which looks ids up in a table."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Shard

from ftrain.core.placements import PARTIAL, REPLICATED, gradient_placement, placement_of
from ftrain.core.primitive import Primitive

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering


@Primitive
def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """Looks ids up in a table. A batch that holds an id outside the table is refused.

    Args:
        ids: Integers of any shape, usually [batch, seq].
        table: [vocab, embed].

    Returns:
        [*ids.shape, embed].
    """
    return F.embedding(ids, table)


@embedding.rule("lower")
def _lower(low: "Lowering", ids: Tensor, table: Tensor) -> Tensor:
    """Looks ids up on one rank. With the vocabulary split, ids of other ranks give zeros, making a partial sum."""
    tp, split, shape = low.tp, gradient_placement(placement_of(table)), (*ids.shape, table.shape[1])
    low.require_ids(ids, len(table), may_be_ignored=False)
    # A compiled lookup would count a negative id from the end, so it is moved past the end, where it fails.
    ids, rows = tp.unwrap(torch.where(ids < 0, len(table), ids), REPLICATED), tp.local(table, split, defer=True)
    if split != Shard(0):
        return tp.placed(F.embedding(ids, rows), Shard(ids.ndim) if split == Shard(1) else REPLICATED, shape)
    ids = ids - tp.box(table.shape, split).offsets[0]
    nearest = ids.clamp(0, len(rows) - 1)
    return tp.placed(F.embedding(nearest, rows) * (nearest == ids)[..., None], PARTIAL, shape)
