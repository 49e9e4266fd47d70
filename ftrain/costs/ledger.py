"""A simulation of one rank's program, which counts its memory and its collectives."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod

from ftrain.backends.collectives import Wire
from ftrain.compiler.graph import Graph
from ftrain.compiler.pieces import PieceGraphs, term_shapes
from ftrain.core.nodes import value
from ftrain.costs.graphs import Collective, GraphCost, graph_cost
from ftrain.costs.optimizer import UpdateCost
from ftrain.plan.plan import Plan
from ftrain.plan.program import (
    Backward,
    BackwardWeights,
    Forward,
    Gather,
    Receive,
    Reduce,
    Release,
    Send,
    ShareUpdate,
    SumTerms,
    SumTied,
    Update,
    program,
    update_program,
)
from ftrain.plan.routes import Exchange


@dataclass
class Ledger:
    """One rank's peak memory and collectives in a step."""

    memory: dict[str, int] = field(default_factory=dict)
    """The bytes of each kind of memory, at the moment when their sum is largest."""
    inside: Counter[Collective] = field(default_factory=Counter)
    """The counts of the collectives inside pieces, which compute waits for."""
    between: Counter[Collective] = field(default_factory=Counter)
    """The counts of the collectives outside pieces, which may overlap with compute."""

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


@dataclass(frozen=True)
class PieceCost:
    """The costs of one piece's graphs on one microbatch."""

    forward: GraphCost
    backward: GraphCost
    backward_weights: GraphCost
    prepared: int
    """The bytes that are computed from the piece's weights and kept beside them, such as fp8 copies."""
    operands: int
    """The bytes that wait from the backward pass for that of the weights."""
    constants: int
    """The bytes that depend on no input, and are kept for the whole run."""

    @property
    def passes(self) -> tuple[GraphCost, GraphCost, GraphCost]:
        return self.forward, self.backward, self.backward_weights


def piece_costs(plan: Plan, pieces: Sequence[PieceGraphs], axes: Mapping[str, str], fused: bool) -> list[PieceCost]:
    @cache
    def cost(graph: Graph | None, is_shared: bool) -> GraphCost:
        return graph_cost(graph, {**axes, "": "pp" if is_shared else "tp"}, fused) if graph else GraphCost()

    def one(p: PieceGraphs, is_shared: bool) -> PieceCost:
        forward, backward, weights = (cost(each, is_shared) for each in (p.forward, p.backward, p.backward_weights))
        operands = [value(node) for node in p.backward_weights.nodes.nodes] if p.backward_weights else []
        reads = p.backward_weights.reads if p.backward_weights else ()
        held = sum(x.nbytes for x, (group, _) in zip(operands, reads, strict=False) if group == "operands")
        prepared = sum(cost(p.prepare, is_shared).outputs)
        constants = sum(cost(p.constants, is_shared).outputs)
        return PieceCost(forward, backward, weights, prepared, held, constants)

    return [one(each, plan.is_shared(number)) for number, each in enumerate(pieces)]


def simulated(plan: Plan, microbatches: int) -> int:
    """Returns how many microbatches to simulate: enough for a pipeline to fill and drain.

    One in the middle then stands for all that are left out.
    """
    return min(microbatches, max(8, 4 * plan.mesh.pp))


class Bookkeeper:
    """The simulator that walks a rank's program, and fills in its Ledger."""

    def __init__(
        self,
        plan: Plan,
        pieces: Sequence[PieceGraphs],
        costs: Sequence[PieceCost],
        update: UpdateCost,
        microbatches: int,
    ) -> None:
        self.plan, self.pieces, self.costs, self.update, self.microbatches = plan, pieces, costs, update, microbatches
        self._numel = cache(plan.numel)

    def ledger(self, pp_index: int) -> Ledger:
        plan, count = self.plan, simulated(self.plan, self.microbatches)
        held = tuple(path for path, tensor in plan.tensors.items() if pp_index in tensor.owners)
        units = {(), *(plan.tensors[path].readers for path in held)}
        self._ledger, self._times, self._pp_index = Ledger(), 1, pp_index
        self._now = Counter(
            weights=plan.stored_bytes(held),
            optimizer=sum(self.update.state[unit] for unit in units),
            gradients=0,
            gathered=self._copies(path for path in held if plan.keeps_copy(plan.tensors[path])),
            activations=0,
            buffers=self._constants(),
        )
        self._live: dict[tuple[object, ...], tuple[str, int]] = {}
        self._unreduced: set[str] = set()
        self._scattered: set[str] = set()
        self._arriving: set[int] = set()
        self._settled, self._sharing = 0, 0
        for step in [*program(plan, pp_index, count, train=True), *update_program(plan, pp_index)]:
            if isinstance(step, Forward | Backward | BackwardWeights | Send | Receive):
                self._times = 1 + (self.microbatches - count) * (step.microbatch == count // 2)
            match step:
                case Forward(piece, microbatch):
                    self._forward(piece, microbatch)
                case Backward(piece, microbatch):
                    self._backward(piece, microbatch)
                case BackwardWeights(piece, microbatch):
                    self._run(piece, self.costs[piece].backward_weights)
                    self._drop("operands", piece, microbatch)
                case Gather():
                    self._start_gather(step)
                case Release(bucket):
                    self._drop("weights", bucket)
                case Reduce():
                    self._start_reduce(step)
                case SumTerms():
                    self._times = 1
                    self._settle()
                    sizes = term_shapes(plan.model, self.pieces).values()
                    self._sum_scalars(sum(map(prod, sizes)), "sum the loss")
                case SumTied(exchange):
                    self._note(buffers=self._exchange(exchange, 4, "sum tied gradients"))
                case Update():
                    self._update(held, units)
                case ShareUpdate(exchange):
                    # Two are under way at a time.
                    size = self._exchange(exchange, plan.precision.storage.itemsize, "share ZeRO-1's updates")
                    self._note(buffers=size + self._sharing)
                    self._sharing = size
                case Send(piece, microbatch, gradient) | Receive(piece, microbatch, gradient):
                    self._link(piece, microbatch, gradient, isinstance(step, Send))
        return self._ledger

    def _constants(self) -> int:
        """Returns the bytes of the tables that are computed once, such as masks. Equal pieces share theirs."""
        by_graph = {piece.constants: cost.constants for piece, cost in zip(self.pieces, self.costs, strict=True)}
        return sum(by_graph.values())

    def _forward(self, piece: int, microbatch: int) -> None:
        cost, edge = self.costs[piece].forward, len(self.pieces[piece + 1].inputs)
        self._run(piece, cost)
        # Under gpipe every microbatch is held, also those that are left out here.
        copies = self._times if self.plan.schedule.holds_all else 1
        self._hold("activations", copies * sum(cost.outputs[:edge]), "x", piece + 1, microbatch)
        self._hold("activations", copies * sum(cost.outputs[edge:]), "saved", piece, microbatch)
        if self.pieces[piece].backward is None:
            self._drop("x", piece, microbatch)

    def _backward(self, piece: int, microbatch: int) -> None:
        graphs, paths, cost = self.pieces[piece], self.plan.reads[piece], self.costs[piece].backward
        added, fresh = (
            [paths[i] for n in each for i in graphs.stacks[n].members] for each in (graphs.added, graphs.fresh)
        )
        self._add_gradients(added)
        self._run(piece, cost)
        self._add_gradients(fresh)
        for key in (("x", piece), ("saved", piece), ("dx", piece + 1)):
            self._drop(*key, microbatch)
        if not self.plan.drops_results(piece, self._pp_index):
            first = len(graphs.terms) * (piece == len(self.pieces) - 1)
            self._hold("activations", sum(cost.outputs[first:][: graphs.passed_back]), "dx", piece, microbatch)
        self._hold("activations", self.costs[piece].operands, "operands", piece, microbatch)

    def _run(self, piece: int, cost: GraphCost) -> None:
        for bucket in [
            bucket for bucket in self._arriving if set(self.plan.buckets[bucket]) & set(self.plan.reads[piece])
        ]:
            self._note()
            self._arriving.remove(bucket)
            self._drop("gather", bucket)
        self._note(activations=cost.peak)
        for collective, count in cost.collectives.items():
            self._ledger.inside[collective] += count * self._times

    def _add_gradients(self, paths: Sequence[str]) -> None:
        if new := tuple(path for path in paths if path not in self._unreduced):
            self._unreduced.update(new)
            self._now["gradients"] += 4 * self._numel(new, "compute")

    def _start_gather(self, gather: Gather) -> None:
        plan, bucket, tensors = self.plan, gather.bucket, self.plan.tensors
        paths, itemsize = plan.buckets[bucket], plan.precision.compute.itemsize
        copied = (path for path in paths if tensors[path].is_copied and not plan.keeps_copy(tensors[path]))
        prepared = sum(self.costs[piece].prepared for piece in {tensors[path].readers[-1] for path in paths})
        self._hold("gathered", self._copies(copied) + prepared, "weights", bucket)
        self._arriving.add(bucket)
        buffers = max((self._exchange(each, itemsize, "gather weights") for each in gather.exchanges), default=0)
        self._hold("buffers", buffers, "gather", bucket)

    def _copies(self, paths: Iterable[str]) -> int:
        return self._numel(tuple(paths), "compute") * self.plan.precision.compute.itemsize

    def _start_reduce(self, reduce: Reduce) -> None:
        paths, final, exchanges = reduce.paths, reduce.final, (*reduce.to_storage, *reduce.onward)
        self._unreduced.difference_update(paths)
        causes = {"reduce_scatter": "scatter gradients", "all_reduce": "sum gradients"}
        buffers = max((self._exchange(each, 4, causes[each.op]) for each in exchanges), default=0)
        self._settle()
        whole = 4 * self._numel(paths, "compute")
        self._note(buffers=whole if buffers else 0)
        self._now["gradients"] -= (
            whole + 4 * self._numel(tuple(p for p in paths if p in self._scattered), "storage") * final
        )
        if final:
            self._settled = self.plan.precision.storage.itemsize * self._numel(paths, "optimizer")
        else:
            self._settled = 4 * self._numel(tuple(path for path in paths if path not in self._scattered), "storage")
            self._scattered.update(paths)
        self._hold("buffers", buffers, "reduce")
        if not buffers:
            self._settle()

    def _settle(self) -> None:
        """Ends the reduction of gradients that is under way, which is taken to last until the next one begins."""
        self._note()
        self._drop("reduce")
        self._now["gradients"] += self._settled
        self._settled = 0

    def _link(self, piece: int, microbatch: int, gradient: bool, sends: bool) -> None:
        sizes = [
            prod(v.local) * v.dtype.itemsize for v in self.pieces[piece].inputs if v.differentiable or not gradient
        ]
        key = "dx" if gradient else "x", piece, microbatch
        if not sends:
            self._hold("activations", sum(sizes), *key)
        elif not self.plan.is_shared(piece):
            self._drop(*key)
        cause = "pass gradients back" if gradient else "pass activations on"
        for size in sizes:
            self._ledger.between[Collective("send" if sends else "receive", "pp", size, cause)] += self._times

    def _update(self, held: Sequence[str], units: set[tuple[int, ...]]) -> None:
        plan, work = self.plan, [cost for unit in units for cost in self.update.work.get(unit, ())]
        for count in self.update.sums:
            self._sum_scalars(count, "the optimizer's tree-wide sums")
        parts = tuple(
            path for path in held if (each := plan.tensors[path]).trainable and each.optimizer != each.storage
        )
        self._hold("buffers", self._numel(parts, "optimizer") * plan.precision.storage.itemsize, "parts")
        self._note(buffers=max((cost.peak for cost in work), default=0))
        for collective, count in (each for cost in work for each in cost.collectives.items()):
            self._ledger.between[collective._replace(cause=f"the optimizer: {collective.cause}")] += count

    def _exchange(self, exchange: Exchange, itemsize: int, cause: str) -> int:
        """Counts a collective, and returns the bytes that it holds while under way."""
        group = self.plan.backend.group("", len(exchange.owners or ()) or self.plan.mesh[exchange.axis])
        return self._count(getattr(group, f"{exchange.op}_wire")(exchange.numel), exchange.axis, itemsize, cause)

    def _sum_scalars(self, count: int, cause: str) -> None:
        if (ranks := self.plan.mesh.size) > 1:
            self._count(self.plan.backend.group("", ranks).all_reduce_wire(count), "all", 4, cause)

    def _count(self, wire: Wire, axis: str, itemsize: int, cause: str) -> int:
        self._ledger.between[Collective(wire.op, axis, wire.sent * itemsize, cause)] += wire.calls * self._times
        return wire.held * itemsize

    def _hold(self, kind: str, size: int, *key: object) -> None:
        self._live[key] = kind, size
        self._now[kind] += size

    def _drop(self, *key: object) -> None:
        kind, size = self._live.pop(key, ("buffers", 0))
        self._now[kind] -= size

    def _note(self, **briefly: int) -> None:
        if self._now.total() + sum(briefly.values()) > self._ledger.peak:
            self._ledger.memory = {kind: size + briefly.get(kind, 0) for kind, size in self._now.items()}
