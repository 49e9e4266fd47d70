"""Refuses a model whose result would change when its rows, or its positions, are split.

Each distinct piece runs on a few random rows, whole and then in two parts, and the results must agree.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from ftrain.compiler.joint import Value
from ftrain.core import keys, tree
from ftrain.core.errors import UserError
from ftrain.core.model import Piece
from ftrain.core.param import Param
from ftrain.core.primitive import Interpreter, Primitive
from ftrain.core.torch_internals import pytree
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan

_ROWS, _SHORT, _POOL = 4, 16, 10007

_FAULTS = (
    "mixes the rows of a batch (a mean, a cumsum, a count of rows), but they are split over microbatches or "
    "ranks. Keep each row to itself and return sums, or run one microbatch on one data rank",
    "mixes the positions of a row (a mean, a cumsum, a shift, arange), but cp splits them. Use "
    "ft.nn.positions, ft.nn.attention or ft.nn.along_row for that, or set cp = 1",
)


def check_splittable(plan: Plan, batch: Tree[Value], rows_are_split: bool) -> None:
    """Raises for a piece that mixes what this plan splits. `batch` describes whole rows, not a cp rank's part."""
    for by_positions in [False] * rows_are_split + [True] * (plan.mesh.cp > 1):
        if culprit := first_to_mix(plan, batch, by_positions):
            raise UserError(f"The piece {culprit.name} {_FAULTS[by_positions]}.")


def first_to_mix(plan: Plan, batch: Tree[Value], by_positions: bool, watch: Interpreter | None = None) -> Piece | None:
    """Finds the first piece whose result changes when the rows, or the positions, come in two parts.

    For a plan that ends in outputs, only those are compared. `watch` is entered while each piece runs.
    """
    try:
        return _first_to_differ(plan, batch, by_positions, _SHORT, watch)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        # The dimension taken for the sequence cannot be shortened, so this tries its full length.
        return _first_to_differ(plan, batch, by_positions, None, watch)


class _Replaying(Interpreter):
    """An interpreter that records the position-crossing primitives on full rows, and replays them for each part.

    Those primitives have their own rules for cp, so only the code around them is under test.
    """

    def __init__(self) -> None:
        super().__init__()
        self.differs = False
        """Whether a part gave such a primitive other operands than the full rows did."""
        self._calls: list[tuple[list[Tensor], Tensor]] = []
        self._part: tuple[Tensor, Iterator[tuple[list[Tensor], Tensor]]] | None = None

    def at(self, positions: Tensor) -> Self:
        """Starts a replay for the part of the rows at these `positions`."""
        self._part = positions, iter(self._calls)
        return self

    def primitive(self, primitive: Primitive, arguments: Mapping[str, Any]) -> Any:
        if not primitive.crosses_positions:
            with self:
                return primitive.definition(**arguments)
        operands = [x for x in pytree.tree_leaves(dict(arguments)) if isinstance(x, Tensor) and x.ndim > 1]
        if self._part is None:
            self._calls.append((operands, result := primitive(**arguments)))
            return result
        positions, (wholes, result) = self._part[0], next(self._part[1])
        # One that gives integers, such as `positions`, needs only its activation's shape, so it is not compared.
        self.differs |= not all(_close(x, whole[:, positions]) for x, whole in zip(operands, wholes, strict=True))
        return result.index_select(min(1, result.ndim - 1), positions)


class _Noise:
    """A source of random tensors that copies them from a small pool, since drawing a large model's weights is slow."""

    def __init__(self, device: str) -> None:
        self.pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0)).to(device)

    def __call__(self, shape: Sequence[int]) -> Tensor:
        self.pool = self.pool.roll(1237)
        return self.pool.repeat(prod(shape) // _POOL + 1)[: prod(shape)].view(tuple(shape))

    def rows(self, like: Value, along: int | None, longest: int | None) -> Tensor:
        sizes = [min(size, longest or size) if dim == along else size for dim, size in enumerate(like.shape)]
        values = self((_ROWS, *sizes[1:]))
        # 0 and 1 are valid as ids, as labels and as masks.
        return values if like.dtype.is_floating_point else (values > 0).to(like.dtype)

    def weight(self, param: Param) -> Tensor:
        # A layer's experts may be too large for one rank, so here they are all the same.
        shape = param.shape[param.holds_experts :]
        return self(shape).div_(prod(shape[1:]) ** 0.5).expand(param.shape)


@torch.no_grad()
def _first_to_differ(
    plan: Plan, batch: Tree[Value], by_positions: bool, longest: int | None, watch: Interpreter | None
) -> Piece | None:
    model, noise, sequences = plan.model, _Noise(plan.device), plan.model.sequence_dims(batch)
    key = keys.fold(keys.key(0, device=plan.device), torch.arange(_ROWS, device=plan.device))
    whole = [*(noise.rows(*each, longest) for each in zip(tree.leaves(batch), sequences, strict=True)), key]
    dims = list(zip(whole, [*sequences, None] if by_positions else [0] * len(whole), strict=True))
    every = torch.arange(next((x.shape[dim] for x, dim in dims if dim is not None), 2), device=plan.device)
    parts = [every, *every.chunk(2)]
    inputs = [tree.refill((batch, key), (x if d is None else x.index_select(d, at) for x, d in dims)) for at in parts]
    carried: Sequence[Tree] = [None] * len(parts)
    culprits: list[Piece] = []
    seen: dict[Hashable, Sequence[Tree]] = {}
    for number, piece in enumerate(model.pieces):
        declared, is_last = piece.select(model.params), number == len(model.pieces) - 1
        kind = piece.kind, repr(tree.map(lambda each: each.shape, [declared, carried[0]])), is_last
        if kind not in seen:
            params, replaying, results = tree.map(noise.weight, declared), _Replaying(), []
            for index, at in enumerate(parts):
                crossing = (replaying.at(at) if index else replaying) if by_positions else nullcontext()
                with crossing, watch or nullcontext():
                    rows, row_keys = inputs[index]
                    results.append(model.call(number, params, carried[index], rows, row_keys, plan.ends_in_loss))
            seen[kind], terms = [x for x, _ in results], [each.values for _, each in results]
            agrees = _agree(seen[kind], partial(_joined, dim=int(by_positions))) or not (plan.ends_in_loss or is_last)
            adds_up = not plan.ends_in_loss or _agree(terms, lambda found, _: torch.stack(found).sum(0))
            culprits += [piece] * (replaying.differs or not (agrees and adds_up))
        carried = seen[kind]
    return next(iter(culprits), None)


def _agree(results: Sequence[Tree], join: Callable[[list[Tensor], torch.Size], Tensor | None]) -> bool:
    """Returns whether the first of `results`, from the unsplit batch, equals the parts' results joined by `join`."""
    for expected, *found in zip(*map(tree.leaves, results), strict=True):
        if (joined := join(found, expected.shape)) is not None and not _close(joined, expected):
            return False
    return True


def _joined(parts: list[Tensor], shape: torch.Size, dim: int) -> Tensor | None:
    """Concatenates the parts, or returns None for a tensor not laid out like the batch, which only the loss tests."""
    others = {(*each[:dim], *each[dim + 1 :]) for each in (shape, *(part.shape for part in parts))}
    fits = len(shape) > dim and len(others) == 1 and sum(part.shape[dim] for part in parts) == shape[dim]
    return torch.cat(parts, dim) if fits else None


def _close(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.float(), expected.float()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=1e-4 * scale, equal_nan=True)
