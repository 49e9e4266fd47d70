"""Each distinct piece of a model, cut into graphs of plain local tensors."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor, fx
from torch.distributed.tensor import Shard

from ftrain.compiler import accumulate, recompute
from ftrain.compiler.graph import Graph, Source
from ftrain.compiler.joint import Call, Joint, Value
from ftrain.compiler.lowering import IdRange, TableOf, TraceContext
from ftrain.compiler.stacks import Stack, find_fusions
from ftrain.compiler.tensor_parallel import REPLICATED, TensorParallel
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.nodes import PREPARED, ancestors, aten, is_view, producer, value
from ftrain.core.tree import Tree
from ftrain.plan.mesh import split_dim
from ftrain.plan.plan import Plan, TensorPlan

# Larger values are recomputed at each call: a fused loop makes a mask faster than memory delivers it.
_CONSTANT_LIMIT = 1 << 20


@dataclass(frozen=True)
class PieceGraphs:
    """`forward` returns the outputs, then what `backward` reads as "saved".

    `backward` returns the gradients of the differentiable inputs, then those of the `fresh` stacks, and
    adds those of the `added` ones to "totals". For the last piece it needs no forward pass, and the outputs
    come first. Both read "weights" by stack, and what `prepare` makes of those as "prepared".
    """

    inputs: Sequence[Value]
    outputs: Tree[Value]
    stacks: Sequence[Stack]
    constants: Graph
    prepare: Graph | None
    forward: Graph | None
    backward: Graph | None
    fresh: Sequence[int]
    added: Sequence[int]
    id_ranges: Sequence[tuple[int, IdRange]]
    tables: Sequence[TableOf]


def microbatch_like(plan: Plan, batch: Tree, rows: int, whole_rows: bool = False) -> Tree[Value]:
    """`rows` of `batch`, whose leaves have a shape and a dtype, as a cp rank sees them."""

    def one(x: Value | Tensor) -> Value:
        shape = (rows, *(size // (1 if whole_rows else plan.mesh.cp) for size in x.shape[1:2]), *x.shape[2:])
        return Value(shape, shape, x.dtype)

    return tree.map(one, batch)


def trace_pieces(
    plan: Plan, context: TraceContext, batch: Tree[Value], microbatches: int, train: bool
) -> list[PieceGraphs]:
    """The graphs of every piece, for a microbatch like `batch`. Equal pieces share theirs."""
    paths = tree.map_with_path(lambda path, _: path, plan.model.params)
    known: dict[Hashable, PieceGraphs] = {}
    graphs, x = [], None
    for index, (piece, reads) in enumerate(zip(plan.model.pieces, plan.reads, strict=True)):
        tp, tensors = TensorParallel(context.tp, ()), [plan.tensors[path] for path in reads]
        weights = [_weight(plan, tp, tensor, train) for tensor in tensors]
        summed = [microbatches > 1 or len(tensor.readers) > 1 for tensor in tensors]
        kinds = [stacking_kind(plan, tensor) for tensor in tensors]
        slots = tree.map(reads.index, piece.select(paths))
        last = index == len(plan.reads) - 1
        identity = (piece.fn, repr(slots), *weights, *summed, *kinds, repr(x), last)
        if identity not in known:
            joint = Joint(Call(plan, context, piece, slots, weights, x, batch, train, last))
            if fusions := find_fusions(joint.projections, kinds):
                # A stack's results are slices, which a piece may be unable to view or to change in place.
                with suppress(UserError):
                    joint = Joint(joint.call, fusions)
            known[identity] = _graphs(joint, summed)
        graphs.append(known[identity])
        x = graphs[-1].outputs
    return graphs


def stacking_kind(plan: Plan, tensor: TensorPlan) -> Hashable:
    """What the members of a stack have in common. None for a weight that would need a copy just to join one."""
    if not plan.backend.fuses or not plan.is_copied(tensor) or len(tensor.readers) > 1:
        return None
    return tensor.trainable, tensor.storage == tensor.compute, tensor.storage == tensor.optimizer


def _weight(plan: Plan, tp: TensorParallel, tensor: TensorPlan, train: bool) -> Value:
    dim = split_dim(tensor.compute, "tp")
    placement = REPLICATED if dim is None else Shard(dim)
    local = tp.box(tensor.shape, placement).sizes
    return Value(tensor.shape, local, plan.precision.compute, placement, train and tensor.trainable)


def _graphs(joint: Joint, summed: Sequence[bool]) -> PieceGraphs:
    call, traced, dw = joint.call, joint.traced, joint.dw
    backend, totals = call.plan.backend, traced.inputs[len(traced.inputs) - len(joint.stacks) :]
    if call.last:
        accumulate.share_losses(traced.module.graph)
    added = [i for i in dw if summed[joint.stacks[i].members[0]] or accumulate.is_of_lookup(dw[i])]
    fresh = [i for i in dw if i not in added]
    effects = [effect for i in added for effect in accumulate.add_in_place(backend, dw[i], totals[i])]
    gradients = [*joint.dx, *(accumulate.unrounded(backend, dw[i]) for i in fresh)]
    backend.rewrite_piece(traced.module.graph)
    graphs = _cut(joint, gradients, effects)
    inputs = tree.leaves(call.x)
    return PieceGraphs(inputs, joint.described, joint.stacks, *graphs, fresh, added, joint.id_ranges, joint.tables)


def _cut(
    joint: Joint, gradients: list[fx.Node], effects: list[fx.Node]
) -> tuple[Graph, Graph | None, Graph | None, Graph | None]:
    call, traced, sources, outputs = joint.call, joint.traced, joint.sources, joint.outputs
    early = dict.fromkeys(_prepared(joint), "prepared") | dict.fromkeys(_constants(joint), "constants")
    taken: dict[str, dict[fx.Node, int]] = {"constants": {}, "prepared": {}, "saved": {}}

    def take(group: str, node: fx.Node) -> Source:
        return group, taken[group].setdefault(node, len(taken[group]))

    def given(node: fx.Node) -> Source | None:
        return take(early[node], node) if node in early else sources.get(node)

    forward = backward = None
    if call.train and call.last:
        backward = traced.extract([*outputs, *gradients], given, effects)
    else:
        if gradients or effects:
            needed = set(ancestors(outputs))
            passed = [node for node in traced.nodes if producer(node) in needed]
            activations = {node for node in passed if node in sources and sources[node][0] == "x"}
            plan, cp_group = call.plan, call.context.cp.name if call.context.cp else ""
            keep = recompute.kept(passed, activations, plan.remat, cp_group, plan.backend.redoes_activation)

            def given_or_saved(node: fx.Node) -> Source | None:
                return given(node) or (take("saved", node) if node in keep else None)

            backward = traced.extract(gradients, given_or_saved, effects, late=set(passed))
        forward = traced.extract([*outputs, *taken["saved"]], given)
    prepare = traced.extract(list(taken["prepared"]), sources.get) if taken["prepared"] else None
    return traced.extract(list(taken["constants"]), lambda _: None), prepare, forward, backward


def _constants(joint: Joint) -> Iterator[fx.Node]:
    """Small tables that depend on no input, such as rotary's cosines. They are computed once."""
    varying, tables = set(joint.sources), set()
    for node in joint.traced.nodes:
        if any(each in varying for each in node.all_input_nodes):
            varying.add(node)
        elif node.op == "get_attr":
            tables.add(node)
            yield node
        elif getattr(node.target, "overloadpacket", None) is aten.arange or tables & set(node.all_input_nodes):
            tables.add(node)
            if isinstance(value(node), Tensor) and not is_view(node) and value(node).numel() <= _CONSTANT_LIMIT:
                yield node


def _prepared(joint: Joint) -> Iterator[fx.Node]:
    """What the lowering has marked and comes from weights alone. It is computed once for each gather of them."""
    varying = {node for node, (group, _) in joint.sources.items() if group != "weights"}
    for node in joint.traced.nodes:
        if any(each in varying for each in node.all_input_nodes):
            varying.add(node)
        elif node.meta.get(PREPARED) and not is_view(node):
            yield node
