"""The linear primitive, which multiplies an activation by a weight."""

from math import prod
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Placement, Shard

from ftrain.core.placements import PARTIAL, REPLICATED, placement_of
from ftrain.core.primitive import Primitive

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering


@Primitive
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, inputs: int = 1) -> Tensor:
    """Multiplies by a weight whose last dimensions are its inputs, in the weight's dtype.

    Args:
        x: [..., *in].
        weight: [*out, *in].
        bias: [*out], or None.
        inputs: How many dimensions `in` has.

    Returns:
        [..., *out].

    Example:
        >>> heads = ft.nn.linear(torch.ones(2, 5, 8), torch.ones(4, 3, 8))  # [batch, seq, heads, head_dim]
        >>> ft.nn.linear(heads, torch.ones(8, 4, 3), inputs=2).shape
        torch.Size([2, 5, 8])
    """
    outputs = weight.shape[:-inputs]
    matrix = weight.reshape(prod(outputs), -1)
    y = F.linear(x.flatten(-inputs).to(weight.dtype), matrix).reshape(*x.shape[:-inputs], *outputs)
    return y if bias is None else y + bias


@linear.rule("lower")
def _lower(low: "Lowering", x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
    """Multiplies on one tp rank.

    A weight split by its outputs (column-parallel) takes all of `x`. One split by its inputs (row-parallel) gives a
    partial sum.
    """
    tp, split = low.tp, placement_of(weight)
    rows, outputs = x.ndim - inputs, weight.ndim - inputs
    shape, is_by_outputs = (*x.shape[:rows], *weight.shape[:outputs]), isinstance(split, Shard) and split.dim < outputs
    lies: Placement = Shard(rows + split.dim) if isinstance(split, Shard) and is_by_outputs else REPLICATED
    may_stack = tp.size == 1 or (is_by_outputs and (bias is None or placement_of(bias) == split))
    if may_stack and (part := low.stacker.product(x, weight, bias, inputs, low.product)) is not None:
        return tp.placed(part, lies, shape)
    bias_at: tuple[Placement, Placement]  # The placements of the bias and of its gradient.
    if is_by_outputs:
        operand, bias_at = tp.shared(x), (split, split)
    elif isinstance(split, Shard):
        operand, lies, bias_at = tp.local(x, Shard(rows + split.dim - outputs)), PARTIAL, (REPLICATED, PARTIAL)
    else:
        own = placement_of(x)
        lies = own if isinstance(own, Shard) and own.dim < rows else REPLICATED
        operand, split = tp.local(x, lies), REPLICATED
        bias_at = REPLICATED, REPLICATED if lies == REPLICATED else PARTIAL
    matrix = tp.local(weight, split, split if isinstance(split, Shard) else bias_at[1], defer=True)
    if bias is not None:
        bias = tp.local(bias, *bias_at, defer=True)
        bias = bias / tp.size if lies == PARTIAL else bias
    return tp.placed(low.product(operand, matrix, bias, inputs), lies, shape)
