"""Muon for the matrices of a model's blocks, with another optimizer for the rest."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ftrain.core import tree
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import Model
from ftrain.core.param import Param
from ftrain.core.tree import Tree
from ftrain.optim.optimizers import NO_DECAY, adamw, descend
from ftrain.optim.schedules import Schedule
from ftrain.optim.transform import Transform, partition

_A, _B, _C, _ITERATIONS = 3.4445, -4.7750, 2.0315, 5
_SCALES = {
    "adamw": lambda rows, columns: 0.2 * max(rows, columns) ** 0.5,
    "original": lambda rows, columns: max(1, rows / columns) ** 0.5,
}


def muon(
    model: Model,
    lr: float | Schedule,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    no_decay: Sequence[str] = NO_DECAY,
    *,
    nesterov: bool = True,
    scale: str = "adamw",
    rest: Transform | None = None,
    matrices: Sequence[str] | None = None,
) -> Transform:
    """Makes Muon, which orthogonalizes each matrix's momentum. Each matrix of a stack is treated by itself.

    Args:
        model: Tells which tensors are the blocks' matrices, and what their sides are (`Param.maps`).
        lr: A rate, or a schedule.
        momentum: The share of the old mean that each step keeps.
        weight_decay: Decoupled decay, as in AdamW.
        no_decay: Globs of the paths that are not decayed.
        nesterov: Whether to look one step of momentum ahead.
        scale: "adamw" makes updates about as large as AdamW's, so that one rate serves both. "original" is
            torch.optim.Muon's default.
        rest: The optimizer of all other tensors. By default it is AdamW with the same rate and decay.
        matrices: Globs that choose the matrices, in place of those of the pieces between the first and the last.

    Returns:
        A Transform.
    """
    if scale not in _SCALES:
        raise unknown("scale for Muon", scale, _SCALES)
    chosen = _matrices(model, matrices)

    def direction(grads: Tree, moments: Tree, t: Tensor) -> tuple[Tree, Tree]:
        mean = tree.map(lambda m, g: momentum * m + (1 - momentum) * g, moments["mean"], grads)

        def step(path: str, m: Tensor, g: Tensor) -> Tensor:
            sides, x = chosen[path].sides, momentum * m + (1 - momentum) * g if nesterov else m
            rows, columns = (prod(x.shape[dim] for dim in dims) for dims in (sides.outputs, sides.inputs))
            (orthogonal,) = orthogonalize([x.permute(sides.order)], [rows], [columns], [True])
            return _SCALES[scale](rows, columns) * orthogonal.movedim(tuple(range(x.ndim)), sides.order)

        return tree.map_with_path(step, mean, grads), {"mean": mean}

    own = descend("muon", direction, ("mean",), lr, weight_decay, no_decay)
    others = rest or adamw(lr, weight_decay=weight_decay, no_decay=no_decay)
    return partition("muon", {"matrices": own, "rest": others}, lambda path: "matrices" if path in chosen else "rest")


@torch.library.custom_op("ftrain::orthogonalize", mutates_args=())
def orthogonalize(tensors: list[Tensor], rows: list[int], columns: list[int], wanted: list[bool]) -> list[Tensor]:
    """Views each tensor as matrices of these sizes, and moves their singular values near 1.

    A tensor that is not `wanted` gives zeros. The compiler merges a block's calls, and uses this to share the matrices
    out among the ranks.
    """
    return orthogonalize_in(None, tensors, rows, columns, wanted)


def orthogonalize_in(
    dtype: torch.dtype | None, tensors: list[Tensor], rows: list[int], columns: list[int], wanted: list[bool]
) -> list[Tensor]:
    """Computes `orthogonalize` in `dtype`, or if None in the tensors' own. Backends register it with a 16-bit one."""
    return [
        _newton_schulz(x.reshape(-1, height, width).squeeze(0), dtype or x.dtype).contiguous().view(x.shape)
        if is_wanted
        else x.new_zeros(x.shape)
        for x, height, width, is_wanted in zip(tensors, rows, columns, wanted, strict=True)
    ]


orthogonalize.register_fake(lambda tensors, *_: [x.new_empty(x.shape) for x in tensors])


def orthogonalizing_flops(numel: int, rows: int, columns: int) -> int:
    short = min(rows, columns)
    return _ITERATIONS * 2 * short * (2 * numel + short**2 * numel // (rows * columns))


def _newton_schulz(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    tall, add_product = matrices.shape[-2] > matrices.shape[-1], torch.addmm if matrices.ndim == 2 else torch.baddbmm
    x = (matrices.mT if tall else matrices).to(dtype)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.mT if tall else x).to(matrices.dtype)


def _matrices(model: Model, globs: Sequence[str] | None) -> dict[str, Param]:
    """Returns the Params that Muon treats, by path: the matrices that match `globs`, or else those of the blocks.

    Blocks are the pieces between the first and the last; in a shorter chain, they are the numbered inner layers.
    """
    params, ends = model.declared, {*model.reads[0], *model.reads[-1]}
    every = [
        path for path, each in params.items() if len(each.shape) > 1 and not (path.endswith("bias") or each.update)
    ]
    if globs is not None:
        chosen = [path for path in every if tree.matches(path, globs)]
    elif len(model.pieces) > 2:
        chosen = [path for path in every if path not in ends]
    else:
        chosen = [path for path in every[1:-1] if tree.matches(path, ["*[0-9].*"])] or every[1:-1]
    if not chosen:
        raise UserError("Muon finds no inner matrix in this model. Name some with matrices=[globs], or use AdamW.")
    return {path: params[path] for path in chosen}
