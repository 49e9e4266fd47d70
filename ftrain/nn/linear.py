"""Products with a weight, and lookups in one."""

from math import prod

import torch.nn.functional as F
from torch import Tensor

from ftrain.core.primitive import primitive


@primitive
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, inputs: int = 1) -> Tensor:
    """Contracts the last `inputs` dimensions of `x` and `weight`, whose others are the output's.

    With a [heads, head_dim, embed] weight, [batch, seq, embed] becomes [batch, seq, heads, head_dim].
    """
    outputs = weight.shape[:-inputs]
    matrix = weight.reshape(prod(outputs), -1)
    y = F.linear(x.flatten(-inputs).to(weight.dtype), matrix).reshape(*x.shape[:-inputs], *outputs)
    return y if bias is None else y + bias


@primitive
def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """The rows of `table` at `ids`."""
    return F.embedding(ids, table)
