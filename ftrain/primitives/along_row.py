"""A primitive for any function that mixes a row's positions, such as a shift, a cumulative sum or a convolution."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.placements import REPLICATED
from ftrain.core.primitive import crossing_positions

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering


def along_row(fn: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Applies a function that mixes the positions of a row. Under cp, the rows are gathered for it.

    Args:
        fn: Takes `tensors` with whole rows, uses no parameter, and returns [batch, seq, ...].
        *tensors: Each [batch, seq, ...].

    Returns:
        The result of `fn`, [batch, seq, ...].

    Example:
        >>> ft.nn.along_row(lambda x: x.cumsum(1), torch.ones(1, 4))
        tensor([[1., 2., 3., 4.]])
    """
    return _along_row(fn, tensors)


@crossing_positions
def _along_row(fn: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    if (y := fn(*tensors)).shape[:2] != tensors[0].shape[:2]:
        raise UserError(f"along_row needs a function that keeps [batch, seq], and this one gives {list(y.shape)}.")
    return y


along_row_primitive = _along_row
"""What an interpreter sees of a call of `along_row`."""


@_along_row.rule("lower")
def _lower(low: "Lowering", fn: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    y = low.own_positions(_along_row(fn, [low.whole_row(low.tp.local(x, REPLICATED)) for x in tensors]), dim=1)
    return low.tp.placed(y, REPLICATED, y.shape)
