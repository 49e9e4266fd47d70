"""Refuses a model whose result would change when its rows, or its positions, are split.

Each distinct piece runs on a few random rows, whole and then in two parts, and the results must agree.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.compiler.joint import Value, loss_terms
from ftrain.core import keys, tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.param import Param
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan

_ROWS, _SHORT, _POOL = 4, 16, 10007

_FAULTS = (
    "mixes the rows of a batch (a mean, a cumsum, a count of rows), but they are split over microbatches or "
    "ranks. Keep each row to itself and return sums, or run one microbatch on one data rank",
    "mixes the positions of a row (a mean, a cumsum, a shift, arange), but cp splits them. Use "
    "ft.nn.positions and ft.nn.attention for that, or set cp = 1",
)


def check_splittable(plan: Plan, batch: Tree[Value], rows_are_split: bool) -> None:
    """`batch` describes whole rows, not a cp rank's part of them."""
    for dim in [0] * rows_are_split + [1] * (plan.mesh.cp > 1):
        try:
            culprit = _first_to_differ(plan, batch, dim, _SHORT)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            # The second dimension was no sequence that can be shortened.
            culprit = _first_to_differ(plan, batch, dim, None)
        if culprit:
            raise UserError(f"The piece {culprit.name} {_FAULTS[dim]}.")


class _AtPositions(TorchFunctionMode):
    """The compiler answers for the two primitives that cross positions, so here they cross none."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__()
        self.positions = positions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.positions:
            return self.positions
        if func is nn.attention:
            q, k, v = args
            return q.mean(3, keepdim=True) + k.mean((2, 3), keepdim=True) + v.mean(2, keepdim=True)
        return func(*args, **(kwargs or {}))


class _Noise:
    """Random values at the cost of a copy, which a block of a large model makes worthwhile."""

    def __init__(self, device: str) -> None:
        self.pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0)).to(device)

    def __call__(self, shape: Sequence[int]) -> Tensor:
        self.pool = self.pool.roll(1237)
        return self.pool.repeat(prod(shape) // _POOL + 1)[: prod(shape)].view(tuple(shape))

    def rows(self, like: Value, longest: int | None) -> Tensor:
        values = self((_ROWS, *(min(size, longest or size) for size in like.shape[1:2]), *like.shape[2:]))
        # 0 and 1 are valid as ids, as labels and as masks.
        return values if like.dtype.is_floating_point else (values > 0).to(like.dtype)

    def weight(self, param: Param) -> Tensor:
        return self(param.shape).div_(prod(param.shape[1:]) ** 0.5)


@torch.no_grad()
def _first_to_differ(plan: Plan, batch: Tree[Value], dim: int, longest: int | None) -> Piece | None:
    noise = _Noise(plan.device)
    key = keys.fold(keys.key(0, device=plan.device), torch.arange(_ROWS, device=plan.device))
    whole = tree.map(lambda like: noise.rows(like, longest), batch), key
    every = torch.arange(next((x.shape[dim] for x in tree.leaves(whole) if x.ndim > dim), 2), device=plan.device)
    parts = [every, *every.chunk(2)]
    inputs = [tree.map(lambda x, at=at: x.index_select(dim, at) if x.ndim > dim else x, whole) for at in parts]
    carried: list[Tree] = [None] * len(parts)
    for piece in _without_repeats(plan.model):
        params, last = tree.map(noise.weight, piece.select(plan.model.params)), piece is plan.model.pieces[-1]
        for index, at in enumerate(parts):
            with _AtPositions(at) if dim else nullcontext():
                carried[index] = piece.fn(params, carried[index], *inputs[index])
        results = [loss_terms(piece, each, plan.device) for each in carried] if last else carried
        for expected, *found in zip(*map(tree.leaves, results), strict=True):
            joined = torch.stack(found).sum(0) if last else _joined(found, expected.shape, dim)
            if joined is not None and not _close(joined.float(), expected.float()):
                return piece
    return None


def _without_repeats(model: Model) -> Iterator[Piece]:
    previous = None
    for piece in model.pieces:
        kind = piece.fn, tree.map(lambda param: param.shape, piece.select(model.params))
        if kind != previous or piece is model.pieces[-1]:
            yield piece
        previous = kind


def _joined(parts: list[Tensor], shape: torch.Size, dim: int) -> Tensor | None:
    """None for what is not laid out like the batch; the loss then shows whether it was used rightly."""
    others = {(*each[:dim], *each[dim + 1 :]) for each in (shape, *(part.shape for part in parts))}
    fits = len(shape) > dim and len(others) == 1 and sum(part.shape[dim] for part in parts) == shape[dim]
    return torch.cat(parts, dim) if fits else None


def _close(found: Tensor, expected: Tensor) -> bool:
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=1e-4 * scale, equal_nan=True)
