"""Each distinct piece of a model, cut into graphs of plain local tensors."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, fx
from torch.distributed.tensor import Shard

from ftrain.compiler import accumulate, deferring, recompute
from ftrain.compiler.constants import find_constants, make_uploads_explicit
from ftrain.compiler.graph import Graph, Source, is_collective
from ftrain.compiler.joint import Call, Joint, Value, trace_call
from ftrain.compiler.lowering import IdRange, Lowering, TraceContext
from ftrain.compiler.stacks import Stack
from ftrain.compiler.tensor_parallel import TensorParallel
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.nodes import EARLY, PREPARED, ancestors, is_view, producer, sort_topologically, value
from ftrain.core.placements import REPLICATED
from ftrain.core.tree import Tree
from ftrain.plan.mesh import split_dim, without
from ftrain.plan.plan import Plan, TensorPlan


@dataclass(frozen=True)
class PieceGraphs:
    """A piece's graphs, and what the runtime needs to know of them.

    `forward` returns the outputs, then the terms, then what `backward` reads as "saved". `backward` returns the
    gradients of the differentiable inputs, then those of the `fresh` stacks, and adds those of the `added` ones to
    "totals". For the last piece it needs no forward pass, and the terms come first. Both read "weights" by stack.

    Under zero-bubble, `backward` leaves out the products that only weights need. It returns their "operands" last, and
    `backward_weights` adds them to "totals".
    """

    inputs: Sequence[Value]
    outputs: Tree[Value]
    terms: Mapping[str, tuple[int, ...]]
    stacks: Sequence[Stack]
    constants: Graph
    """The graph that computes the values that depend on no input. It runs once."""
    prepare: Graph | None
    """The graph that computes "prepared" from the weights alone. It runs each time that they are gathered."""
    common: Graph | None
    """The graph that computes "common" from a microbatch alone. It runs once for all equal pieces."""
    forward: Graph | None
    backward: Graph | None
    backward_weights: Graph | None
    fresh: Sequence[int]
    added: Sequence[int]
    overwritten: Sequence[int]
    """Those of the `added` stacks whose totals `backward` overwrites if "is_first" is set."""
    id_ranges: Sequence[tuple[int, IdRange]]
    placeholders: Mapping[Source, Value]

    @cached_property
    def passed_on(self) -> int:
        """The number of tensors that the piece hands to the next one."""
        return len(tree.leaves(self.outputs))

    @cached_property
    def passed_back(self) -> int:
        """The number of gradients that it hands to the one before."""
        return sum(each.differentiable for each in self.inputs)


def term_shapes(model: Model, pieces: Sequence[PieceGraphs]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each total that the pieces add to, by its full name. The last piece's come first."""
    shapes: dict[str, tuple[int, ...]] = {}
    for number in reversed(range(len(pieces))):
        for name, shape in pieces[number].terms.items():
            if shapes.setdefault(full := model.term_name(number, name), shape) != shape:
                raise UserError(f"Two pieces report {full!r} in different shapes. Give each a name of its own.")
    return shapes


def microbatch_like(plan: Plan, batch: Tree, rows: int, whole_rows: bool = False) -> Tree[Value]:
    """Describes `rows` of `batch`, whose leaves have a shape and a dtype, as a cp rank sees them."""

    def one(x: Value | Tensor, along: int | None) -> Value:
        parts = 1 if whole_rows else plan.mesh.cp
        shape = (rows, *(size // (parts if dim == along else 1) for dim, size in enumerate(x.shape) if dim))
        return Value(shape, shape, x.dtype)

    return tree.refill(batch, map(one, tree.leaves(batch), plan.model.sequence_dims(batch)))


@dataclass(frozen=True)
class Uncut:
    """A piece's rewritten trace, which any recomputation and any schedule can cut into graphs."""

    joint: Joint
    gradients: list[fx.Node]
    effects: list[fx.Node]
    """The additions to the gradients' totals."""
    fresh: list[int]
    added: list[int]
    overwritten: list[int]


def trace_pieces(
    plan: Plan, context: TraceContext, batch: Tree[Value], microbatches: int, train: bool,
    lowering: type[Lowering] = Lowering, traces: dict[Hashable, Uncut] | None = None,
) -> list[PieceGraphs]:  # fmt: skip
    """Makes the graphs of every piece, for a microbatch like `batch`. Equal pieces share theirs.

    `traces` keeps the slow part for later calls, whose tp, cp, precision and batch must be the same.
    """
    traces = {} if traces is None else traces
    known: dict[Hashable, PieceGraphs] = {}
    graphs, x = [], None
    for index, (piece, reads) in enumerate(zip(plan.model.pieces, plan.reads, strict=True)):
        # The pp ranks split a shared head in the way that tp's ranks split any piece.
        own, axis = (replace(context, tp=context.pp), "pp") if plan.is_shared(index) else (context, "tp")
        tp, tensors = TensorParallel(own.tp), [plan.tensors[path] for path in reads]
        weights = [_weight(plan, tp, axis, tensor, train) for tensor in tensors]
        summed = [microbatches > 1 or len(tensor.readers) > 1 or plan.schedule.splits_backward for tensor in tensors]
        kinds, ruled = [stacking_kind(plan, tensor) for tensor in tensors], [bool(t.param.update) for t in tensors]
        slots = tree.map(reads.index, piece.select(plan.model.paths))
        last = plan.ends_in_loss and index == len(plan.reads) - 1
        identity = (piece.kind, repr(slots), *weights, *summed, *kinds, *ruled, repr(x), last, axis, tp.size)
        if identity not in traces:
            call = Call(plan, own, piece, slots, weights, x, batch, train, last, ruled, lowering)
            traces[identity] = _rewritten(trace_call(call, kinds), summed)
        if identity not in known:
            known[identity] = _graphs(plan, traces[identity])
        graphs.append(known[identity])
        x = graphs[-1].outputs
    return graphs


def stacking_kind(plan: Plan, tensor: TensorPlan) -> Hashable:
    """Returns a key that is equal for weights that may share a stack, or None if stacking would cost an extra copy."""
    if not plan.backend.fuses or not tensor.is_copied or len(tensor.readers) > 1:
        return None
    return tensor.trainable, tensor.storage == tensor.compute, tensor.storage == tensor.optimizer


def _weight(plan: Plan, tp: TensorParallel, axis: str, tensor: TensorPlan, train: bool) -> Value:
    dim = split_dim(tensor.compute, axis)
    placement = REPLICATED if dim is None else Shard(dim)
    shape = plan.mesh.box(tensor.shape, without(tensor.compute, axis), plan.mesh.coordinates(0)).sizes
    local, is_trained = tp.box(shape, placement).sizes, train and tensor.trainable
    return Value(shape, local, tensor.compute_dtype, placement, is_trained, is_ep_share=shape != tensor.shape)


def _rewritten(joint: Joint, summed: Sequence[bool]) -> Uncut:
    call, traced, dw = joint.call, joint.traced, joint.dw
    backend = call.plan.backend
    if call.last:
        accumulate.share_losses(traced.module.graph)
        sort_topologically(traced.module.graph)
    added = [i for i in dw if summed[joint.stacks[i].members[0]] or accumulate.is_best_added(backend, dw[i])]
    fresh = [i for i in dw if i not in added]
    # Under zero-bubble, a total is made in one pass and first written in a later one.
    is_first = None if call.plan.schedule.splits_backward else joint.input_at(("is_first", 0))
    effects = []
    overwritten = []
    for stack in added:
        additions = accumulate.add_in_place(backend, dw[stack], joint.input_at(("totals", stack)), is_first)
        effects += additions
        if is_first in additions[0].all_input_nodes:
            overwritten.append(stack)
    gradients = [*joint.dx, *(accumulate.unrounded(backend, dw[i]) for i in fresh)]
    backend.rewrite_piece(traced.module.graph)
    call.lowering.finish(traced.module.graph)
    make_uploads_explicit(traced.module.graph, joint.sources)
    return Uncut(joint, gradients, effects, fresh, added, overwritten)


def _graphs(plan: Plan, uncut: Uncut) -> PieceGraphs:
    joint, graphs = uncut.joint, _cut(plan, uncut.joint, uncut.gradients, uncut.effects)
    return PieceGraphs(
        tree.leaves(joint.call.x), joint.described, joint.terms, joint.stacks, *graphs, uncut.fresh, uncut.added,
        uncut.overwritten, joint.id_ranges, joint.placeholders,
    )  # fmt: skip


def _cut(
    plan: Plan, joint: Joint, gradients: list[fx.Node], effects: list[fx.Node]
) -> tuple[Graph, Graph | None, Graph | None, Graph | None, Graph | None, Graph | None]:
    call, traced, sources, outputs = joint.call, joint.traced, joint.sources, joint.outputs
    hoists = call.lowering.hoists
    prepared = (
        node for node in _made_from(joint, "weights") if hoists or (node.meta.get(PREPARED) and not is_view(node))
    )
    constants = dict.fromkeys(find_constants(traced.module.graph, sources), "constants")
    early = dict.fromkeys(prepared, "prepared") | dict.fromkeys(_made_from(joint, "batch") if hoists else (), "common")
    early |= constants
    taken: dict[str, dict[fx.Node, int]] = {"constants": {}, "prepared": {}, "common": {}, "saved": {}}

    def take(group: str, node: fx.Node) -> Source:
        return group, taken[group].setdefault(node, len(taken[group]))

    def given(node: fx.Node) -> Source | None:
        return take(early[node], node) if node in early else sources.get(node)

    forward = backward = backward_weights = None
    if plan.schedule.splits_backward and not (plan.schedule.shares_head and call.last):
        effects, later, operands = deferring.split(traced.nodes, [*outputs, *gradients], effects, sources)
        held = {node: ("operands", number) for number, node in enumerate(operands)}
        backward_weights = (
            traced.extract([], lambda node: held.get(node) or sources.get(node), later) if later else None
        )
        gradients = [*gradients, *operands]
    if call.train and call.last:
        backward = traced.extract([*outputs, *gradients], given, effects)
    else:
        if gradients or effects:
            needed = set(ancestors([*outputs, *(node for node in traced.nodes if node.meta.get(EARLY))]))
            passed = [node for node in traced.nodes if producer(node) in needed]
            activations = {node for node in passed if node in sources and sources[node][0] == "x"}
            cp_group = call.context.cp.name if call.context.cp else ""
            keep = recompute.kept(passed, activations, plan.remat, cp_group, plan.backend.redoes_activation)

            def given_or_saved(node: fx.Node) -> Source | None:
                return given(node) or (take("saved", node) if node in keep else None)

            backward = traced.extract(gradients, given_or_saved, effects, late=set(passed))
        forward = traced.extract([*outputs, *taken["saved"]], given)

    for graph in (forward, backward):
        if graph:
            plan.backend.fuse(graph.nodes)

    def made(group: str) -> Graph | None:
        def source(node: fx.Node) -> Source | None:
            return take("constants", node) if node in constants else sources.get(node)

        return traced.extract(list(taken[group]), source) if taken[group] else None

    prepare, common = made("prepared"), made("common")
    return (
        traced.extract(list(taken["constants"]), lambda _: None),
        prepare,
        common,
        forward,
        backward,
        backward_weights,
    )


def _made_from(joint: Joint, group: str) -> Iterator[fx.Node]:
    """Yields the tensors that are computed from this group of inputs, and from no other."""
    origins: dict[fx.Node, set[str]] = {node: {source[0]} for node, source in joint.sources.items()}
    for node in joint.traced.nodes:
        if node not in origins:
            origins[node] = set().union(*map(origins.__getitem__, node.all_input_nodes))
            if origins[node] == {group} and isinstance(value(node), Tensor) and not is_collective(node):
                yield node
