"""The primitive that gives each token's position in its row."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.placements import REPLICATED
from ftrain.core.primitive import crossing_positions

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering
    from ftrain.generation.decoding import Decoding


@crossing_positions
def positions(x: Tensor, limit: int | None = None, documents: Tensor | None = None) -> Tensor:
    """Numbers the tokens of a row. Unlike `torch.arange`, it stays right under cp and in generation.

    Args:
        x: [batch, seq, ...], of which only the shape and device matter.
        limit: How many positions the model has. Longer rows are refused, and generation stops there.
        documents: [batch, seq]. The count starts again wherever this number changes.

    Returns:
        Integers from 0: [seq], or [batch, seq] where rows may differ.
    """
    if limit is not None and x.shape[1] > limit:
        raise UserError(f"Rows have {x.shape[1]} tokens, but the model has {limit} positions. Shorten them.")
    places = torch.arange(x.shape[1], device=x.device)
    if documents is None:
        return places
    return places - torch.where(documents != documents.roll(1, 1), places, 0).cummax(1).values


@positions.rule("lower")
def _lower(low: "Lowering", x: Tensor, limit: int | None, documents: Tensor | None) -> Tensor:
    numbers = None if documents is None else low.whole_row(low.tp.unwrap(documents, REPLICATED))
    every = positions(torch.empty(0, x.shape[1] * low.plan.mesh.cp, device=x.device), limit, numbers)
    return low.own_positions(every, dim=-1)


@positions.rule("decode")
def _decode(decoding: "Decoding", x: Tensor, limit: int | None, documents: Tensor | None) -> Tensor:
    return decoding.positions
