"""What passes between pieces, caught on its way and put together as the whole model would have it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import whole_row
from ftrain.compiler.pieces import PieceGraphs
from ftrain.compiler.tensor_parallel import REPLICATED, TensorParallel
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Piece
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan
from ftrain.runtime.batches import place_on
from ftrain.runtime.forward_backward import ForwardBackward
from ftrain.runtime.hosts import hosts


class Taps:
    """A watch that keeps the inputs of pieces, or their gradients."""

    def __init__(self, passes: ForwardBackward, is_wanted: Callable[[int, bool], bool]) -> None:
        self.passes, self.is_wanted = passes, is_wanted
        self._caught: dict[tuple[int, bool], list[Sequence[Tensor]]] = defaultdict(list)
        self._pieces: Sequence[PieceGraphs] = ()
        self._microbatches = self._rows = 0

    def begin(self, pieces: Sequence[PieceGraphs], microbatches: int, rows: int) -> None:
        self._pieces, self._microbatches, self._rows = pieces, microbatches, rows

    def see(self, piece: int, gradient: bool, tensors: Sequence[Tensor]) -> None:
        if self.is_wanted(piece, gradient):
            self._caught[piece, gradient].append(tensors)

    def placed(self, piece: int, gradient: bool) -> Tree[Tensor]:
        """On every rank, placed as a batch. None for a tensor that is not laid out by rows, or has no gradient."""
        described = self._pieces[piece - 1].outputs if piece else None
        if gradient:
            described = tree.map(lambda each: each if each.differentiable else None, described)
        caught = self._caught.pop((piece, gradient), [])
        found = (self._joined(each, [parts[i] for parts in caught]) for i, each in enumerate(tree.leaves(described)))
        return place_on(self.passes.world, tree.refill(described, found))

    def _joined(self, like: Value, parts: list[Tensor]) -> Tensor | None:
        plan, world, context = self.passes.plan, self.passes.world, self.passes.context
        if like.shape[:1] != (self._rows,):
            return None
        if parts:
            tp = TensorParallel(context.tp, ())
            rows = torch.cat([tp.unwrap(tp.wrap(part, like.placement, like.shape), REPLICATED) for part in parts])
            rows = whole_row(plan, context.cp, rows) if rows.ndim > 1 else rows
        else:
            shape = [
                self._microbatches * self._rows,
                *(size * plan.mesh.cp for size in like.shape[1:2]),
                *like.shape[2:],
            ]
            rows = torch.zeros(shape, dtype=like.dtype, device=world.device)
        if plan.mesh.pp == 1:
            return rows
        return world.group("pp", tuple(range(plan.mesh.pp))).start_all_reduce(rows)().to(like.dtype)


class FirstNonFinite:
    """A watch that notes, in the order of one process, which piece first gives a value that is not finite."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.order = plan, 2 * len(plan.reads)

    def begin(self, pieces: Sequence[PieceGraphs], microbatches: int, rows: int) -> None: ...

    def see(self, piece: int, gradient: bool, tensors: Sequence[Tensor]) -> None:
        if not all(bool(x.isfinite().all()) for x in tensors):
            self.order = min(self.order, 2 * len(self.plan.reads) - 1 - piece if gradient else piece - 1)

    def culprit(self, loss_is_finite: bool) -> str:
        """All ranks call it."""
        count, order = len(self.plan.reads), hosts(self.plan.mesh.size > 1).combine(self.order, min)
        first = order if loss_is_finite else min(order, count - 1)
        if first == 2 * count:
            return "a weight's gradient"
        name = self.plan.piece_name(first if first < count else 2 * count - 1 - first)
        return f"the {'forward' if first < count else 'backward'} pass of {name}"


class _Logits(TorchFunctionMode):
    logits: Tensor | None = None

    def __init__(self, select: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.select = select

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (nn.cross_entropy, nn.classify):
            return func(*args, **(kwargs or {}))
        x = self.select(args[0], args[-1])
        self.logits = nn.linear(x, args[1]) if func is nn.cross_entropy else x
        return (x.sum(), x.sum(), {})[: 2 + (func is nn.classify)]


def logits_piece(last: Piece, select: Callable[[Tensor, Tensor], Tensor] = lambda x, targets: x) -> Piece:
    """`last`, giving its logits and not its loss. `select(x, targets)` may first narrow what they are made of."""

    def logits(*arguments: Tree) -> Tensor:
        with _Logits(select) as mode:
            last.fn(*arguments)
        if mode.logits is None:
            raise UserError("This model has no logits: its loss is neither ft.nn.cross_entropy nor ft.nn.classify.")
        return mode.logits

    return replace(last, fn=logits)


def with_logits(plan: Plan) -> Plan:
    """The same places for a chain in which the logits enter one more piece, which does nothing."""
    *body, last = plan.model.pieces
    ending = Piece(lambda p, x, batch, key: (x.new_zeros(()), 0), reads={})
    stages = (*plan.stages[:-1], range(plan.stages[-1].start, len(plan.reads) + 1))
    model = replace(plan.model, pieces=[*body, logits_piece(last), ending])
    return replace(plan, model=model, reads=(*plan.reads, ()), stages=stages)
