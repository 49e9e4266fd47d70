"""Muon for the matrices of a model's blocks, with another optimizer for the rest."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ftrain.core import tree
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import Model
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
    """`model` tells which tensors are the blocks' matrices, and how each is flattened to rows and columns.
    `matrices` chooses others, by globs.

    With `scale="adamw"`, updates are about as large as AdamW's, so that one rate serves both; "original" is
    torch.optim.Muon's default. `rest` is by default AdamW with the same rate and decay.
    """
    if scale not in _SCALES:
        raise unknown("scale for Muon", scale, _SCALES)
    rows = _rows_of_matrices(model, matrices)

    def direction(grads: Tree, moments: Tree, t: Tensor) -> tuple[Tree, Tree]:
        mean = tree.map(lambda m, g: momentum * m + (1 - momentum) * g, moments["mean"], grads)

        def step(path: str, m: Tensor, g: Tensor) -> Tensor:
            (orthogonal,) = orthogonalize([momentum * m + (1 - momentum) * g if nesterov else m], [rows[path]], [True])
            return _SCALES[scale](rows[path], g.numel() // rows[path]) * orthogonal

        return tree.map_with_path(step, mean, grads), {"mean": mean}

    own = descend("muon", direction, ("mean",), lr, weight_decay, no_decay)
    others = rest or adamw(lr, weight_decay=weight_decay, no_decay=no_decay)
    return partition("muon", {"matrices": own, "rest": others}, lambda path: "matrices" if path in rows else "rest")


@torch.library.custom_op("ftrain::orthogonalize", mutates_args=())
def orthogonalize(tensors: list[Tensor], rows: list[int], wanted: list[bool]) -> list[Tensor]:
    """Each as a matrix of so many `rows`, with its singular values moved near 1; zeros where not `wanted`.

    The compiler joins a block's calls into one, and has each rank want its share.
    """
    return orthogonalize_in(None, tensors, rows, wanted)


def orthogonalize_in(
    dtype: torch.dtype | None, tensors: list[Tensor], rows: list[int], wanted: list[bool]
) -> list[Tensor]:
    """`orthogonalize`, iterating in `dtype` or else the tensors' own. A backend registers it with a narrower one."""
    return [
        _newton_schulz(x.reshape(count, -1), dtype or x.dtype).contiguous().view(x.shape)
        if is_wanted
        else x.new_zeros(x.shape)
        for x, count, is_wanted in zip(tensors, rows, wanted, strict=True)
    ]


orthogonalize.register_fake(lambda tensors, rows, wanted: [x.new_empty(x.shape) for x in tensors])


def orthogonalizing_flops(numel: int, rows: int) -> int:
    short = min(rows, numel // rows)
    return _ITERATIONS * 2 * short * (2 * numel + short**2)


def _newton_schulz(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).to(dtype)
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.T if tall else x).to(matrix.dtype)


def _rows_of_matrices(model: Model, globs: Sequence[str] | None) -> dict[str, int]:
    """Blocks are the pieces between the first and the last; in a shorter chain, the numbered inner layers."""
    params, paths = tree.flatten(model.params), tree.map_with_path(lambda path, _: path, model.params)
    every = [path for path, param in params.items() if len(param.shape) > 1 and not path.endswith("bias")]
    ends = {path for piece in (model.pieces[0], model.pieces[-1]) for path in tree.leaves(piece.select(paths))}
    if globs is not None:
        chosen = [path for path in every if tree.matches(path, globs)]
    elif len(model.pieces) > 2:
        chosen = [path for path in every if path not in ends]
    else:
        chosen = [path for path in every[1:-1] if tree.matches(path, ["*[0-9].*"])] or every[1:-1]
    if not chosen:
        raise UserError("Muon finds no inner matrix in this model. Name some with matrices=[globs], or use AdamW.")
    return {path: prod(params[path].sides[0].values()) for path in chosen}
