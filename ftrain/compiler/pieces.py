"""Each distinct piece of a model, traced with its backward pass into graphs of plain local tensors."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor, fx
from torch.distributed.tensor import Placement, Shard
from torch.distributed.tensor.experimental import implicit_replication

from ftrain.compiler import accumulate, recompute
from ftrain.compiler.graph import (
    Example,
    Graph,
    Source,
    Trace,
    ancestors,
    aten,
    because,
    is_view,
    producer,
    trace,
    value,
)
from ftrain.compiler.lowering import IdRange, Lowering, Site, decompositions
from ftrain.compiler.mesh import split_dim
from ftrain.compiler.plan import Plan
from ftrain.compiler.tensor_parallel import SUMMAND, WHOLE, TensorParallel, placement_of, settled
from ftrain.compiler.users_code import users_code
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Piece
from ftrain.core.tree import Tree

# Larger values are recomputed at each call: a fused loop makes a mask faster than memory delivers it.
_CONSTANT_LIMIT = 1 << 20


@dataclass(frozen=True)
class Value:
    """A tensor at a piece's edge. `shape` is the whole over tp, and `local` this rank's part."""

    shape: tuple[int, ...]
    local: tuple[int, ...]
    dtype: torch.dtype
    placement: Placement = WHOLE
    differentiable: bool = False


@dataclass(frozen=True)
class PieceGraphs:
    """`forward` returns the outputs, then what `backward` reads as "saved".

    `backward` returns the gradients of the differentiable inputs, then those of the `fresh` weights, and
    adds those of the other trainable weights to "totals". For the last piece it needs no forward pass,
    and the outputs come first.
    """

    inputs: Sequence[Value]
    outputs: Tree[Value]
    constants: Graph
    forward: Graph | None
    backward: Graph | None
    fresh: Sequence[int]
    added: Sequence[int]
    id_ranges: Sequence[tuple[int, IdRange]]


def microbatch_like(plan: Plan, batch: Tree, rows: int, whole_rows: bool = False) -> Tree[Value]:
    """`rows` of `batch`, whose leaves have a shape and a dtype, as a cp rank sees them."""

    def one(x: Value | Tensor) -> Value:
        shape = (rows, *(size // (1 if whole_rows else plan.mesh.cp) for size in x.shape[1:2]), *x.shape[2:])
        return Value(shape, shape, x.dtype)

    return tree.map(one, batch)


def trace_pieces(plan: Plan, site: Site, batch: Tree[Value], microbatches: int, train: bool) -> list[PieceGraphs]:
    """The graphs of every piece, for a microbatch like `batch`. Equal pieces share theirs."""
    paths = tree.map_with_path(lambda path, _: path, plan.model.params)
    known: dict[Hashable, PieceGraphs] = {}
    graphs, x = [], None
    for index, (piece, reads) in enumerate(zip(plan.model.pieces, plan.reads, strict=True)):
        tp = TensorParallel(site.tp, ())
        weights = [_weight(plan, tp, path, train) for path in reads]
        summed = [microbatches > 1 or len(plan.tensors[path].readers) > 1 for path in reads]
        slots = tree.map(reads.index, piece.select(paths))
        last = index == len(plan.reads) - 1
        identity = (piece.fn, repr(slots), *weights, *summed, repr(x), last)
        if identity not in known:
            known[identity] = _Tracer(plan, site, piece, slots, weights, x, batch, train, last).graphs(summed)
        graphs.append(known[identity])
        x = graphs[-1].outputs
    return graphs


def _weight(plan: Plan, tp: TensorParallel, path: str, train: bool) -> Value:
    tensor = plan.tensors[path]
    dim = split_dim(tensor.compute, "tp")
    placement = WHOLE if dim is None else Shard(dim)
    local = tp.box(tensor.shape, placement).sizes
    return Value(tensor.shape, local, plan.precision.compute, placement, train and tensor.trainable)


@dataclass
class _Tracer:
    plan: Plan
    site: Site
    piece: Piece
    slots: Tree[int]
    weights: list[Value]
    x: Tree[Value]
    batch: Tree[Value]
    train: bool
    last: bool
    outputs: Tree[Value] = None
    id_ranges: list[tuple[int, IdRange]] = field(default_factory=list)

    def graphs(self, summed: Sequence[bool]) -> PieceGraphs:
        inputs, batch = tree.leaves(self.x), tree.leaves(self.batch)
        groups: dict[str, list[Example]] = {
            "weights": [(each.local, each.dtype) for each in self.weights],
            "x": [(each.local, each.dtype) for each in inputs],
            "batch": [(each.local, each.dtype) for each in batch],
            "key": [(batch[0].local[:1], torch.int64)],
            "scale": [((), torch.float32)],
            "totals": [(each.local, torch.float32) for each in self.weights],
        }
        names = [(group, index) for group, examples in groups.items() for index in range(len(examples))]

        def joint(*flat: Tensor) -> list[Tensor]:
            arguments = iter(flat)
            with implicit_replication(), torch.enable_grad():
                return self._joint(*(list(islice(arguments, len(each))) for each in groups.values()))

        examples = [example for each in groups.values() for example in each]
        traced = trace(
            f"The piece {self.piece.name}", joint, examples, self.plan.device, decompositions(self.plan, self.site)
        )
        sources = dict(zip(traced.inputs, names, strict=True))
        results = iter(traced.outputs)
        outputs = list(islice(results, len(tree.leaves(self.outputs))))
        dy = list(islice(results, 0 if self.last else sum(v.differentiable for v in tree.leaves(self.outputs))))
        dx = list(islice(results, sum(each.differentiable for each in inputs)))
        dw = dict(zip((i for i, each in enumerate(self.weights) if each.differentiable), results, strict=True))
        sources |= {node: ("dy", index) for index, node in enumerate(dy)}

        if self.last:
            accumulate.share_losses(traced.module.graph)
        added = [i for i in dw if summed[i] or accumulate.is_of_lookup(dw[i])]
        fresh = [i for i in dw if i not in added]
        totals = traced.inputs[len(traced.inputs) - len(self.weights) :]
        effects = [effect for i in added for effect in accumulate.add_in_place(dw[i], totals[i])]
        gradients = [*dx, *(accumulate.unrounded(dw[i]) for i in fresh)]
        constants, forward, backward = self._cut(traced, sources, outputs, gradients, effects)
        return PieceGraphs(inputs, self.outputs, constants, forward, backward, fresh, added, self.id_ranges)

    def _cut(
        self,
        traced: Trace,
        sources: dict[fx.Node, Source],
        outputs: list[fx.Node],
        gradients: list[fx.Node],
        effects: list[fx.Node],
    ) -> tuple[Graph, Graph | None, Graph | None]:
        foldable = set(_constants(traced, sources))
        constants: dict[fx.Node, int] = {}
        saved: dict[fx.Node, int] = {}

        def given(node: fx.Node) -> Source | None:
            if node in foldable:
                return "constants", constants.setdefault(node, len(constants))
            return sources.get(node)

        forward = backward = None
        if self.train and self.last:
            backward = traced.extract([*outputs, *gradients], given, effects)
        else:
            if gradients or effects:
                needed = set(ancestors(outputs))
                passed = [node for node in traced.nodes if producer(node) in needed]
                activations = {node for node in passed if node in sources and sources[node][0] == "x"}
                keep = recompute.kept(passed, activations, self.plan.remat, self.site.cp.name if self.site.cp else "")

                def given_or_saved(node: fx.Node) -> Source | None:
                    return given(node) or (("saved", saved.setdefault(node, len(saved))) if node in keep else None)

                backward = traced.extract(gradients, given_or_saved, effects, late=set(passed))
            forward = traced.extract([*outputs, *saved], given)
        return traced.extract(list(constants), lambda _: None), forward, backward

    def _joint(self, *groups: list[Tensor]) -> list[Tensor]:
        """The outputs, placeholders for their gradients, and the gradients of inputs and weights."""
        local_weights, local_x, batch, (key,), (scale,), _ = groups
        lowering = Lowering(self.plan, self.site)
        tp = lowering.tp
        described = [*tree.leaves(self.x), *self.weights]
        leaves = [
            tp.wrap(local, each.placement, each.shape).detach().requires_grad_(each.differentiable)
            for local, each in zip([*local_x, *local_weights], described, strict=True)
        ]
        x, weights = tree.refill(self.x, leaves), leaves[len(local_x) :]
        with lowering:
            params = tree.map(weights.__getitem__, self.slots)
            with users_code(f"The piece {self.piece.name}"):
                result = self.piece.fn(params, x, tree.refill(self.batch, batch), key if self.train else None)
        self.id_ranges = [(i, limits) for ids, limits in lowering.lookups for i, t in enumerate(batch) if t is ids]

        result = self._checked(result)
        places = tree.map(lambda y: WHOLE if self.last else settled(placement_of(y)), result)
        tp.cause = "the piece's result"
        with because(tp.cause):
            local = tree.map(lambda y, place: tp.local(y, place).contiguous(), result, places)
        self.outputs = tree.map(
            lambda y, part, place: Value(tuple(y.shape), tuple(part.shape), y.dtype, place, y.requires_grad),
            result,
            local,
            places,
        )
        outputs = tree.leaves(local)
        roots = [y for y in (outputs[:1] if self.last else outputs) if y.requires_grad]
        dy = [] if self.last else [torch.empty(y.shape, dtype=y.dtype, device=y.device) for y in roots]
        wanted = [index for index, each in enumerate(described) if each.differentiable]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if roots and wanted:
            with users_code(f"The gradient of the piece {self.piece.name}"):
                found = torch.autograd.grad(roots, [leaves[i] for i in wanted], dy or [scale], allow_unused=True)
        gradients = [
            _local_gradient(tp, gradient, described[i], scale.device, is_weight=i >= len(local_x))
            for i, gradient in zip(wanted, found, strict=True)
        ]
        return [*outputs, *dy, *gradients]

    def _checked(self, result: Tree) -> Tree[Tensor]:
        if self.last:
            return loss_terms(self.piece, result, self.plan.device)
        for path, leaf in tree.flatten(result).items():
            if not isinstance(leaf, Tensor):
                raise UserError(f"The piece {self.piece.name} passes on {path or leaf!r}, which is no tensor.")
        return result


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


def _local_gradient(
    tp: TensorParallel, gradient: Tensor | None, of: Value, device: torch.device, is_weight: bool
) -> Tensor:
    dtype = torch.float32 if is_weight else of.dtype
    if gradient is None:
        return torch.zeros(of.local, dtype=dtype, device=device)
    # The gradient of a weight that every tp rank holds is a summand, as it is over the data axes.
    is_summand = is_weight and of.placement == WHOLE and tp.size > 1
    if is_summand and placement_of(gradient) == SUMMAND:
        return tp.unwrap(gradient, SUMMAND).contiguous().to(dtype)
    local = tp.unwrap(gradient, of.placement).contiguous().to(dtype)
    return local / tp.size if is_summand else local


def _constants(traced: Trace, sources: dict[fx.Node, Source]) -> Iterator[fx.Node]:
    """Small tables that depend on no input, such as rotary's cosines. They are computed once."""
    varying, tables = set(sources), set()
    for node in traced.nodes:
        if any(each in varying for each in node.all_input_nodes):
            varying.add(node)
        elif node.op == "get_attr":
            tables.add(node)
            yield node
        elif getattr(node.target, "overloadpacket", None) is aten.arange or tables & set(node.all_input_nodes):
            tables.add(node)
            if isinstance(value(node), Tensor) and not is_view(node) and value(node).numel() <= _CONSTANT_LIMIT:
                yield node
