"""Refuses a model whose result would change when its rows, or its positions, are split.

Each distinct piece runs on a few random rows, whole and then in parts, and the results must agree.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.compiler.pieces import Value, loss_terms
from ftrain.compiler.plan import Plan
from ftrain.core import keys, tree
from ftrain.core.errors import UserError
from ftrain.core.model import Piece
from ftrain.core.param import Param
from ftrain.core.tree import Tree

_ROWS, _SHORT = 4, 16

_MENDS = (
    "mixes the rows of a batch (a mean, a cumsum, a count of rows), but they are split over microbatches or "
    "ranks. Keep each row to itself and return sums, or run one microbatch on one data rank",
    "mixes the positions of a row (a mean, a cumsum, a shift, arange), but cp splits them. Use "
    "ft.nn.positions and ft.nn.attention for that, or set cp = 1",
)


class _AtPositions(TorchFunctionMode):
    """The two primitives that may cross positions are lowered by the compiler, so here they cross none."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__()
        self.positions = positions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.positions:
            return self.positions
        if func is nn.attention:
            q, k, v = args
            return (q.mean(-1, keepdim=True) + k.mean(-1, keepdim=True).mean(2, keepdim=True)) + v.mean(
                2, keepdim=True
            )
        return func(*args, **(kwargs or {}))


def check_splittable(plan: Plan, batch: Tree[Value], rows_are_split: bool) -> None:
    """`batch` describes whole rows, not a cp rank's part of them."""
    for dim in [0] * rows_are_split + [1] * (plan.mesh.cp > 1):
        try:
            _compare(plan, batch, dim, _SHORT)
        except UserError as error:
            if _MENDS[dim] in str(error):
                raise
            _compare(plan, batch, dim, None)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            # The second dimension was not one that can be shortened.
            _compare(plan, batch, dim, None)


@torch.no_grad()
def _compare(plan: Plan, batch: Tree[Value], dim: int, longest: int | None) -> None:
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(10007, generator=generator).to(plan.device)

    def noise(shape: Sequence[int]) -> Tensor:
        count = torch.Size(shape).numel()
        return (
            pool.roll(int(torch.randint(len(pool), (), generator=generator)))
            .repeat(count // len(pool) + 1)[:count]
            .view(shape)
        )

    def sample(of: Value) -> Tensor:
        shape = (_ROWS, *(min(size, longest or size) for size in of.shape[1:2]), *of.shape[2:])
        # 0 and 1 are valid as ids, as labels and as masks.
        return noise(shape) if of.dtype.is_floating_point else (noise(shape) > 0).to(of.dtype)

    def weight(param: Param) -> Tensor:
        return noise(param.shape).div_((param.numel / param.shape[0]) ** 0.5 if param.shape else 1)

    whole = tree.map(sample, batch)
    whole = {
        "batch": whole,
        "key": keys.fold(keys.key(0, device=plan.device), torch.arange(_ROWS, device=plan.device)),
    }
    length = next((x.shape[dim] for x in tree.leaves(whole) if x.ndim > dim), 2)
    every = torch.arange(length, device=plan.device)
    parts = [every, every[: length // 2], every[length // 2 :]]
    inputs = [
        tree.map(lambda x, part=part: x.index_select(dim, part) if x.ndim > dim else x, whole)
        for part in parts
    ]
    carried: list[Tree] = [None] * len(parts)

    def run(piece: Piece, params: Tree, index: int) -> Tree:
        call: Callable[[], Tree] = lambda: piece.fn(params, carried[index], *inputs[index].values())  # noqa: E731
        if dim == 0:
            return call()
        with _AtPositions(parts[index]):
            return call()

    pieces = plan.model.pieces
    for previous, piece in zip([None, *pieces], pieces, strict=False):
        repeats = previous is not None and previous.fn is piece.fn and piece is not pieces[-1]
        if repeats and repr(previous.select(plan.model.params)) == repr(piece.select(plan.model.params)):
            continue
        params = tree.map(weight, piece.select(plan.model.params))
        carried = [run(piece, params, index) for index in range(len(parts))]
        last = piece is pieces[-1]
        results = [loss_terms(piece, each, plan.device) for each in carried] if last else carried
        for expected, *found in zip(*map(tree.leaves, results), strict=True):
            if not _agree(expected, found, dim, last):
                raise UserError(f"The piece {piece.name} {_MENDS[dim]}.")


def _agree(whole: Tensor, parts: list[Tensor], dim: int, summed: bool) -> bool:
    if summed:
        joined = torch.stack(parts).sum(0)
    elif whole.ndim > dim and sum(part.shape[dim] for part in parts) == whole.shape[dim]:
        if any(part.shape[dim + 1 :] != whole.shape[dim + 1 :] for part in parts):
            return True
        joined = torch.cat(parts, dim)
    else:
        # It is not laid out like the batch; the loss will show whether it was used rightly.
        return True
    scale = whole.float().nan_to_num(0, 0, 0).abs().max()
    return torch.allclose(joined.float(), whole.float(), rtol=0, atol=1e-4 * float(scale), equal_nan=True)
