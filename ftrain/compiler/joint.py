"""One piece's forward and backward pass, traced together on this rank's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor, fx
from torch.distributed.tensor import Placement
from torch.distributed.tensor.experimental import implicit_replication

from ftrain.compiler.graph import Example, Source, Trace, trace
from ftrain.compiler.lowering import Fused, IdRange, Lowering, TableOf, TraceContext
from ftrain.compiler.stacks import Projection, Stack, stacks_for
from ftrain.compiler.tensor_parallel import PARTIAL, REPLICATED, TensorParallel, placement_of, settled
from ftrain.compiler.trace_errors import explaining_errors
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Piece
from ftrain.core.nodes import because
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan


@dataclass(frozen=True)
class Value:
    """A tensor at a piece's edge. `shape` is the whole over tp, and `local` this rank's part."""

    shape: tuple[int, ...]
    local: tuple[int, ...]
    dtype: torch.dtype
    placement: Placement = REPLICATED
    differentiable: bool = False


@dataclass(frozen=True)
class Call:
    """A piece, with all that its trace depends on. `slots` says which of `weights` each of its parameters is."""

    plan: Plan
    context: TraceContext
    piece: Piece
    slots: Tree[int]
    weights: Sequence[Value]
    x: Tree[Value]
    batch: Tree[Value]
    train: bool
    last: bool


@dataclass
class Joint:
    """The trace of a call, in which each of `fusions` is one product."""

    call: Call
    fusions: Sequence[Sequence[Projection]] = ()
    traced: Trace = field(init=False)
    stacks: list[Stack] = field(init=False)
    sources: dict[fx.Node, Source] = field(init=False)
    described: Tree[Value] = field(init=False)
    """The piece's result."""
    outputs: list[fx.Node] = field(init=False)
    dx: list[fx.Node] = field(init=False)
    dw: dict[int, fx.Node] = field(init=False)
    """By the number of the stack."""
    id_ranges: list[tuple[int, IdRange]] = field(init=False)
    tables: list[TableOf] = field(init=False)
    projections: list[Projection] = field(init=False)

    def __post_init__(self) -> None:
        call, plan = self.call, self.call.plan
        self.stacks = stacks_for(self.fusions, [each.local for each in call.weights])
        inputs, batch = tree.leaves(call.x), tree.leaves(call.batch)
        groups: dict[str, list[Example]] = {
            "weights": [(stack.shape, plan.precision.compute) for stack in self.stacks],
            "x": [(each.local, each.dtype) for each in inputs],
            "batch": [(each.local, each.dtype) for each in batch],
            "key": [(batch[0].local[:1], torch.int64)],
            "scale": [((), torch.float32)],
            "totals": [(stack.shape, torch.float32) for stack in self.stacks],
        }

        def both_passes(*flat: Tensor) -> list[Tensor]:
            arguments = iter(flat)
            with implicit_replication(), torch.enable_grad():
                return self._run(*(list(islice(arguments, len(each))) for each in groups.values()))

        examples = [example for each in groups.values() for example in each]
        decompositions = plan.backend.decompositions(call.context.compiled)
        self.traced = trace(f"The piece {call.piece.name}", both_passes, examples, plan.device, decompositions)
        names: list[Source] = [(group, index) for group, each in groups.items() for index in range(len(each))]
        self.sources = dict(zip(self.traced.inputs, names, strict=True))
        results, described = iter(self.traced.outputs), tree.leaves(self.described)
        self.outputs = list(islice(results, len(described)))
        late: list[Source] = [(group, table) for table in self.tables for group in ("tables", "counts")]
        late += [("dy", index) for index in range(0 if call.last else sum(v.differentiable for v in described))]
        self.sources |= {next(results): name for name in late}
        self.dx = list(islice(results, sum(each.differentiable for each in inputs)))
        trained = (number for number, stack in enumerate(self.stacks) if call.weights[stack.members[0]].differentiable)
        self.dw = dict(zip(trained, results, strict=True))

    def _run(self, *groups: list[Tensor]) -> list[Tensor]:
        """The outputs; placeholders for tables and for the outputs' gradients; the gradients of inputs and stacks."""
        local_stacks, local_x, batch, (key,), (scale,), _ = groups
        call, name = self.call, self.call.piece.name
        tp = TensorParallel(call.context.tp, call.plan.sharding.tp_axes)
        # A stack of several is plain, since its members may be split along different dimensions.
        likes = [*tree.leaves(call.x), *(call.weights[stack.members[0]] for stack in self.stacks)]
        is_plain = [False] * len(local_x) + [len(stack.members) > 1 for stack in self.stacks]
        leaves = [
            (local if plain else tp.wrap(local, like.placement, like.shape))
            .detach()
            .requires_grad_(like.differentiable)
            for local, like, plain in zip([*local_x, *local_stacks], likes, is_plain, strict=True)
        ]
        weights, fused = self._members(tp, leaves[len(local_x) :])
        with Lowering(call.plan, call.context, tp, batch, weights, fused) as lowering:
            params, x = tree.map(weights.__getitem__, call.slots), tree.refill(call.x, leaves)
            with explaining_errors(f"The piece {name}"):
                result = call.piece.fn(params, x, tree.refill(call.batch, batch), key if call.train else None)
        self.id_ranges, self.tables, self.projections = lowering.id_ranges, list(lowering.tables), lowering.projections

        outputs = self._local_outputs(tp, result)
        roots = [y for y in (outputs[:1] if call.last else outputs) if y.requires_grad]
        dy = [] if call.last else [torch.empty(y.shape, dtype=y.dtype, device=y.device) for y in roots]
        wanted = [index for index, like in enumerate(likes) if like.differentiable]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if roots and wanted:
            with explaining_errors(f"The gradient of the piece {name}"):
                found = torch.autograd.grad(roots, [leaves[i] for i in wanted], dy or [scale], allow_unused=True)
        gradients = []
        for index, gradient in zip(wanted, found, strict=True):
            is_weight, local = index >= len(local_x), [*local_x, *local_stacks][index]
            if gradient is None:
                gradient = torch.zeros(local.shape, dtype=local.dtype, device=local.device)
            elif not is_plain[index]:
                gradient = _local_gradient(tp, gradient, likes[index].placement, is_weight)
            gradients.append(gradient.contiguous().to(torch.float32 if is_weight else local.dtype))
        return [*outputs, *(x for listed in lowering.tables.values() for x in listed), *dy, *gradients]

    def _members(self, tp: TensorParallel, leaves: Sequence[Tensor]) -> tuple[list[Tensor], list[Fused]]:
        """Each weight as the piece sees it, and the stacks that stand behind some of them."""
        weights: dict[int, Tensor] = {}
        for stack, leaf in zip(self.stacks, leaves, strict=True):
            for index, part in zip(stack.members, stack.parts(leaf), strict=True):
                like = self.call.weights[index]
                weights[index] = part if part is leaf else tp.placed(part, like.placement, like.shape)
        led_by: dict[int | None, tuple[Stack, Tensor]] = {
            stack.members[0]: (stack, leaf) for stack, leaf in zip(self.stacks, leaves, strict=True)
        }
        fused = [
            Fused(*led_by[first.weight], None if first.bias is None else led_by[first.bias][1])
            for first, *_ in self.fusions
        ]
        return [weights[index] for index in sorted(weights)], fused

    def _local_outputs(self, tp: TensorParallel, result: Tree) -> list[Tensor]:
        call = self.call
        if call.last:
            result = loss_terms(call.piece, result, call.plan.device)
        for path, leaf in tree.flatten(result).items():
            if not isinstance(leaf, Tensor):
                raise UserError(f"The piece {call.piece.name} passes on {path or leaf!r}, which is no tensor.")
        places = tree.map(lambda y: REPLICATED if call.last else settled(placement_of(y)), result)
        tp.cause = "the piece's result"
        with because(tp.cause):
            local = tree.map(lambda y, place: tp.local(y, place).contiguous(), result, places)
        self.described = tree.map(
            lambda y, part, place: Value(tuple(y.shape), tuple(part.shape), y.dtype, place, y.requires_grad),
            result,
            local,
            places,
        )
        return tree.leaves(local)


def loss_terms(piece: Piece, result: Tree, device: str) -> dict[str, Tensor]:
    """The last piece's result by name: "loss", "count", and any further sums."""
    if isinstance(result, tuple | list) and len(result) in (2, 3):
        terms = {"loss": result[0], "count": result[1], **(result[2] if len(result) == 3 else {})}
        terms = {name: t if isinstance(t, Tensor) else torch.full((), t, device=device) for name, t in terms.items()}
        if terms["loss"].ndim == terms["count"].ndim == 0:
            return {name: term.float() for name, term in terms.items()}
    raise UserError(
        f"The loss ({piece.name}) must return two scalars, the sum of its losses and their count: "
        "`return losses.sum(), losses.numel()`. A mean could not be combined over ranks and microbatches."
    )


def _local_gradient(tp: TensorParallel, gradient: Tensor, placement: Placement, is_weight: bool) -> Tensor:
    # The gradient of a weight that every tp rank holds is a partial sum, as it is over the data axes.
    is_partial_sum = is_weight and placement == REPLICATED and tp.size > 1
    if is_partial_sum and placement_of(gradient) == PARTIAL:
        return tp.unwrap(gradient, PARTIAL)
    local = tp.unwrap(gradient, placement)
    return local.float() / tp.size if is_partial_sum else local
