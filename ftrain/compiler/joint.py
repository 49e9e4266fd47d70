"""One piece's forward and backward pass, traced together on this rank's tensors."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor, fx
from torch.distributed.tensor import Placement
from torch.distributed.tensor.experimental import implicit_replication

from ftrain.compiler.gathering import CannotSplitError, GatheringWhereNeeded
from ftrain.compiler.graph import Example, Source, Trace, trace
from ftrain.compiler.lowering import IdRange, Lowering, TraceContext
from ftrain.compiler.stacks import Fused, Projection, Stack, Stacker, find_fusions, stacks_for
from ftrain.compiler.tensor_parallel import TensorParallel
from ftrain.compiler.trace_errors import explaining_errors
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Piece
from ftrain.core.nodes import because
from ftrain.core.placements import PARTIAL, REPLICATED, gradient_placement, placement_of
from ftrain.core.result import STATISTICS, Terms, split_result
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan


@dataclass(frozen=True)
class Value:
    """The description of a tensor that enters or leaves a piece. `shape` spans all tp ranks; `local` is this rank's."""

    shape: tuple[int, ...]
    local: tuple[int, ...]
    dtype: torch.dtype
    placement: Placement = REPLICATED
    differentiable: bool = False
    is_ep_share: bool = False
    """Whether it is only this ep rank's experts of a stack."""


@dataclass(frozen=True)
class Call:
    """A piece, with all that its trace depends on. `slots` is its tree of parameters, as indices into `weights`."""

    plan: Plan
    context: TraceContext
    piece: Piece
    slots: Tree[int]
    weights: Sequence[Value]
    x: Tree[Value]
    batch: Tree[Value]
    train: bool
    last: bool
    """Whether the piece computes the loss."""
    ruled: Sequence[bool]
    """For each of the weights, whether it has an update rule."""
    lowering: type[Lowering]


@dataclass
class Joint:
    """The trace of a call's forward and backward pass together, in which each of `fusions` is one product."""

    call: Call
    fusions: Sequence[Sequence[Projection]] = ()
    gathers_all: bool = False
    traced: Trace = field(init=False)
    stacks: list[Stack] = field(init=False)
    sources: dict[fx.Node, Source] = field(init=False)
    described: Tree[Value] = field(init=False)
    """The description of the tensors that the piece passes on."""
    terms: dict[str, tuple[int, ...]] = field(init=False)
    """The shapes of the piece's terms, by names that `Model.term_name` fills in."""
    outputs: list[fx.Node] = field(init=False)
    """The nodes of the tensors that the piece passes on, and then of its terms."""
    dx: list[fx.Node] = field(init=False)
    """The gradients of the piece's differentiable inputs."""
    dw: dict[int, fx.Node] = field(init=False)
    """The gradient of each trainable stack of weights, by the stack's index."""
    id_ranges: list[tuple[int, IdRange]] = field(init=False)
    placeholders: dict[Source, Value] = field(init=False)
    projections: list[Projection] = field(init=False)

    def __post_init__(self) -> None:
        call, plan = self.call, self.call.plan
        self.stacks = stacks_for(self.fusions, [each.local for each in call.weights])
        inputs, batch = tree.leaves(call.x), tree.leaves(call.batch)
        groups: dict[str, list[Example]] = {
            "weights": [(stack.shape, call.weights[stack.members[0]].dtype) for stack in self.stacks],
            "x": [(each.local, each.dtype) for each in inputs],
            "batch": [(each.local, each.dtype) for each in batch],
            "key": [(batch[0].local[:1], torch.int64)],
            "scale": [((), torch.float32)],
            "is_first": [((1,), torch.bool, torch.device("cpu"))],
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
        self.outputs = list(islice(results, len(described) + len(self.terms)))
        late = [*self.placeholders, *(("dy", index) for index in range(sum(v.differentiable for v in described)))]
        self.sources |= {next(results): name for name in late}
        self.dx = list(islice(results, sum(each.differentiable for each in inputs)))
        trained = (number for number, stack in enumerate(self.stacks) if call.weights[stack.members[0]].differentiable)
        self.dw = dict(zip(trained, results, strict=True))

    def input_at(self, source: Source) -> fx.Node:
        return next(node for node in self.traced.inputs if self.sources[node] == source)

    def _run(self, *groups: list[Tensor]) -> list[Tensor]:
        """Returns the outputs, the terms, the placeholders, the outputs' gradients, and those of inputs and stacks."""
        local_stacks, local_x, batch, (key,), (scale,), *_ = groups
        call, name = self.call, self.call.piece.name
        tp = TensorParallel(call.context.tp)
        # A stack of several weights is no DTensor, since its members may be split along different dimensions.
        likes = [*tree.leaves(call.x), *(call.weights[stack.members[0]] for stack in self.stacks)]
        is_plain = [False] * len(local_x) + [len(stack.members) > 1 for stack in self.stacks]
        leaves = [
            (local if plain else tp.wrap(local, like.placement, like.shape))
            .detach()
            .requires_grad_(like.differentiable)
            for local, like, plain in zip([*local_x, *local_stacks], likes, is_plain, strict=True)
        ]
        weights, fused = self._members(tp, leaves[len(local_x) :])
        stacker, batch_tree = Stacker(tp, weights, fused), tree.refill(call.batch, batch)
        lowering = call.lowering(call.plan, call.context, tp, batch_tree, stacker, self.gathers_all)
        weights = [lowering.all_experts(w) if v.is_ep_share else w for w, v in zip(weights, call.weights, strict=True)]
        params, x = tree.map(weights.__getitem__, call.slots), tree.refill(call.x, leaves)
        wanted = [index for index, like in enumerate(likes) if like.differentiable]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        with GatheringWhereNeeded(tp) if tp.size > 1 else nullcontext():
            x = lowering.whole(x) if self.gathers_all else x
            with explaining_errors(f"The piece {name}"), lowering:
                returned = call.piece.fn(params, x, batch_tree, key if call.train else None)
            outputs, terms = self._local_result(tp, returned, weights)
            roots = [y for y in outputs if y.requires_grad]
            dy = [torch.empty(y.shape, dtype=y.dtype, device=y.device) for y in roots]
            losses = [terms.values[each] for each in terms.losses if terms.values[each].requires_grad]
            if (roots or losses) and wanted:
                with explaining_errors(f"The gradient of the piece {name}"):
                    seeds, inputs = [*dy, *[scale] * len(losses)], [leaves[index] for index in wanted]
                    found = torch.autograd.grad([*roots, *losses], inputs, seeds, allow_unused=True)
        self.id_ranges, self.projections = lowering.id_ranges, stacker.projections
        self.placeholders = {
            source: Value(tuple(each.shape), tuple(each.shape), each.dtype)
            for source, each in lowering.placeholders.items()
        }
        gradients = []
        for index, gradient in zip(wanted, found, strict=True):
            is_weight, local = index >= len(local_x), [*local_x, *local_stacks][index]
            if gradient is None:
                gradient = torch.zeros(local.shape, dtype=local.dtype, device=local.device)
            elif not is_plain[index]:
                gradient = _local_gradient(tp, gradient, likes[index].placement, is_weight)
            gradients.append(gradient.contiguous().to(torch.float32 if is_weight else local.dtype))
        return [*outputs, *terms.values.values(), *lowering.placeholders.values(), *dy, *gradients]

    def _members(self, tp: TensorParallel, leaves: Sequence[Tensor]) -> tuple[list[Tensor], list[Fused]]:
        """Returns each weight as the piece sees it, and the stacks that stand behind some of them."""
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

    def _local_result(
        self, tp: TensorParallel, returned: Tree, weights: Sequence[Tensor]
    ) -> tuple[list[Tensor], Terms]:
        call, name = self.call, self.call.piece.name
        labels = {id(weight): f"{{{index}}}" for index, weight in enumerate(weights) if call.ruled[index]}
        result, terms = split_result(name, returned, call.last, call.plan.device, lambda x: labels.get(id(x)))
        for path, leaf in tree.flatten(result).items():
            if not isinstance(leaf, Tensor):
                raise UserError(f"The piece {name} passes on {path or leaf!r}, which is no tensor.")
        places = tree.map(lambda y: gradient_placement(placement_of(y)), result)
        wanted = [each for each in terms.values if call.train or not each.startswith(STATISTICS)]
        tp.cause = "the piece's result"
        with because(tp.cause):
            local = tree.map(lambda y, place: tp.local(y, place).contiguous(), result, places)
            values = {each: tp.local(terms.values[each], REPLICATED).contiguous() for each in wanted}
        self.described = tree.map(
            lambda y, part, place: Value(tuple(y.shape), tuple(part.shape), y.dtype, place, y.requires_grad),
            result,
            local,
            places,
        )
        terms = Terms(values, terms.losses) if call.plan.ends_in_loss else Terms({}, ())
        self.terms = {each: tuple(x.shape) for each, x in terms.values.items()}
        return tree.leaves(local), terms


def trace_call(call: Call, kinds: Sequence[Hashable]) -> Joint:
    """Traces a call with activations sharded and projections stacked, or without either where it fails.

    Weights of equal `kinds` may be stacked.
    """
    try:
        joint = Joint(call)
    except Exception:
        if call.context.tp is None:
            raise
        # What fails on replicated tensors too is the piece's own fault, and is reported as in one process.
        joint = Joint(call, gathers_all=True)
    if fusions := find_fusions(joint.projections, kinds):
        # A stack's results are slices, which a piece may be unable to view or to change in place.
        with suppress(UserError, CannotSplitError):
            return Joint(call, fusions, joint.gathers_all)
    return joint


def _local_gradient(tp: TensorParallel, gradient: Tensor, placement: Placement, is_weight: bool) -> Tensor:
    # The gradient of a weight that every tp rank holds is a partial sum, as it is over the data axes.
    is_partial_sum = is_weight and placement == REPLICATED and tp.size > 1
    if is_partial_sum and placement_of(gradient) == PARTIAL:
        return tp.unwrap(gradient, PARTIAL)
    local = tp.unwrap(gradient, placement)
    return local.float() / tp.size if is_partial_sum else local
