"""What passes between pieces, caught on its way and put together as the whole model would have it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import whole_row
from ftrain.compiler.pieces import PieceGraphs
from ftrain.compiler.tensor_parallel import TensorParallel
from ftrain.core import tree
from ftrain.core.placements import REPLICATED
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
        self._length: int | None = None

    def begin(self, pieces: Sequence[PieceGraphs], microbatches: int, rows: int, length: int | None) -> None:
        self._pieces, self._microbatches, self._rows, self._length = pieces, microbatches, rows, length

    def see(self, piece: int, gradient: bool, tensors: Sequence[Tensor]) -> None:
        if self.is_wanted(piece, gradient):
            self._caught[piece, gradient].append(tensors)

    def placed(self, piece: int, gradient: bool) -> Tree[Tensor]:
        """Joins the tensors that were kept into a global batch. One without rows, or without a gradient, is None."""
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
        has_positions = like.shape[1:2] == (self._length,)
        if parts:
            tp = TensorParallel(context.tp)
            rows = torch.cat([tp.unwrap(tp.wrap(part, like.placement, like.shape), REPLICATED) for part in parts])
            rows = whole_row(plan, context.cp, rows) if has_positions else rows
        else:
            rest = (like.shape[1] * plan.mesh.cp, *like.shape[2:]) if has_positions else like.shape[1:]
            shape = self._microbatches * self._rows, *rest
            rows = torch.zeros(shape, dtype=like.dtype, device=world.device)
        if plan.mesh.pp == 1:
            return rows
        return world.group("pp", tuple(range(plan.mesh.pp))).start_all_reduce(rows)().to(like.dtype)


class FirstNonFinite:
    """A watch that finds the first piece to give an infinity or a NaN, in the order that one process would run them."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.order = plan, 2 * len(plan.reads)

    def begin(self, pieces: Sequence[PieceGraphs], microbatches: int, rows: int, length: int | None) -> None: ...

    def see(self, piece: int, gradient: bool, tensors: Sequence[Tensor]) -> None:
        if not all(bool(x.isfinite().all()) for x in tensors):
            self.order = min(self.order, 2 * len(self.plan.reads) - 1 - piece if gradient else piece - 1)

    def culprit(self, loss_is_finite: bool) -> str:
        """Returns a phrase that names the first pass to give such a value on any rank. All ranks must call it."""
        count, order = len(self.plan.reads), hosts(self.plan.mesh.size > 1).combine(self.order, min)
        first = order if loss_is_finite else min(order, count - 1)
        if first == 2 * count:
            return "a weight's gradient"
        name = self.plan.model.piece_name(first if first < count else 2 * count - 1 - first)
        return f"the {'forward' if first < count else 'backward'} pass of {name}"
