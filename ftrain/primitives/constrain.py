"""Names an activation's axes, which tells tensor parallelism how to split it."""

from typing import TYPE_CHECKING

from torch import Tensor
from torch.distributed.tensor import Shard

from ftrain.core.box import leaves_a_rank_empty
from ftrain.core.errors import UserError, unknown
from ftrain.core.placements import REPLICATED
from ftrain.core.primitive import Primitive

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering


@Primitive
def constrain(x: Tensor, axes: str) -> Tensor:
    """Names the logical axes of an activation. Under tp, this is where partial sums are added up and split again.

    Args:
        x: Any tensor.
        axes: One name for each dimension, as in "batch seq embed": `batch`, `seq`, an axis of a Param, or `_`.

    Returns:
        The same values.
    """
    if len(axes.split()) != x.ndim:
        raise UserError(f"constrain(x, {axes!r}) needs one name for each of x's {x.ndim} dimensions.")
    return x


@constrain.rule("lower")
def _lower(low: "Lowering", x: Tensor, axes: str) -> Tensor:
    names, tp = axes.split(), low.tp
    for axis in sorted(set(names) - low.plan.logical_axes):
        raise UserError(
            f'{unknown("axis in constrain", axis, low.plan.logical_axes)} An axis that no Param has is "_".'
        )
    constrain.definition(x, axes)
    dims = (names.index(axis) for axis in low.plan.sharding.tp_axes if axis in names)
    dim = next((dim for dim in dims if not leaves_a_rank_empty(x.shape[dim], tp.size)), None)
    placement = REPLICATED if dim is None else Shard(dim)
    with low.because(f"constrain({axes!r})"):
        return tp.placed(tp.local(x, placement), placement, x.shape)
