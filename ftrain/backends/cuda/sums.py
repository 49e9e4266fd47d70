"""A rewrite that lets Inductor sum a bias's gradient in the same kernel that makes its terms."""

from typing import Any

import torch
from torch import fx

from ftrain.core.nodes import aten, call, name_of, value

# With fewer sums than this, Inductor cuts them up to fill the GPU, and they fuse with nothing.
_MANY = 1 << 16


def sum_each_row_first(graph: fx.Graph) -> None:
    """Turns a sum over all tokens into one along each row of the batch, and a small one over the rows.

    The first runs over the same loops as the kernel that writes its terms, so Inductor makes one kernel of the two.
    """
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        arguments: Any = node.args
        terms = origin = arguments[0]
        while name_of(origin) in ("view", "_unsafe_view"):
            origin = origin.args[0]
        if list(arguments[1] or ()) != [0] or value(terms).ndim != 2 or value(origin).ndim != 3:
            continue
        rows, _, width = value(origin).shape
        if width == value(terms).shape[1] and rows * width >= _MANY and value(terms).dtype.is_floating_point:
            like = value(origin).new_empty(rows, width, dtype=torch.promote_types(value(origin).dtype, torch.float32))
            by_row = call(aten.sum.dim_IntList, origin, [1], before=node, like=like)
            by_row.kwargs = {"dtype": like.dtype}
            total = call(
                aten.sum.dim_IntList, by_row, *arguments[1:], before=node, like=like.new_empty(value(node).shape)
            )
            node.target, node.args, node.kwargs = aten._to_copy.default, (total,), {"dtype": value(node).dtype}
