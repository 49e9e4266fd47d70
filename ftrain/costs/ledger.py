"""Walks one rank's program as the runtime would, and keeps the books of memory and collectives."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod

from ftrain.compiler.graph import Graph
from ftrain.compiler.pieces import PieceGraphs
from ftrain.core import tree
from ftrain.costs.graphs import Collective, GraphCost, graph_cost
from ftrain.costs.optimizer import UpdateCost
from ftrain.costs.transfers import Moves, Transfers
from ftrain.plan import routes
from ftrain.plan.plan import Plan
from ftrain.plan.program import Backward, Forward, Gather, Receive, Reduce, Release, Send, program


@dataclass
class Ledger:
    memory: dict[str, int] = field(default_factory=dict)
    """Bytes by kind, at the moment when their sum is largest."""
    inside: Counter[Collective] = field(default_factory=Counter)
    """Those in pieces, which compute waits for."""
    between: Counter[Collective] = field(default_factory=Counter)

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


@dataclass(frozen=True)
class PieceCost:
    forward: GraphCost
    backward: GraphCost
    prepared: int
    """The bytes of what is made of its weights, and kept beside them."""


def piece_costs(pieces: Sequence[PieceGraphs], cp_group: str, fused: bool) -> list[PieceCost]:
    @cache
    def cost(graph: Graph | None) -> GraphCost:
        return graph_cost(graph, {cp_group: "cp"}, fused) if graph else GraphCost()

    return [PieceCost(cost(p.forward), cost(p.backward), sum(cost(p.prepare).outputs)) for p in pieces]


def simulated(plan: Plan, microbatches: int) -> int:
    """Enough for a pipeline to fill and drain. One in the middle then stands for all that are left out."""
    return min(microbatches, max(8, 4 * plan.mesh.pp))


class Bookkeeper:
    def __init__(
        self,
        plan: Plan,
        pieces: Sequence[PieceGraphs],
        costs: Sequence[PieceCost],
        update: UpdateCost,
        microbatches: int,
    ) -> None:
        self.plan, self.pieces, self.costs, self.update, self.microbatches = plan, pieces, costs, update, microbatches
        self.transfers = Transfers(plan)
        self._numel = cache(self.transfers.numel)
        self._gather, self._reduce = cache(self.transfers.gather), cache(self.transfers.reduce)

    def ledger(self, pp_index: int) -> Ledger:
        plan, count = self.plan, simulated(self.plan, self.microbatches)
        held = tuple(path for path, tensor in plan.tensors.items() if pp_index in tensor.owners)
        units = {(), *(plan.tensors[path].readers for path in held)}
        self._ledger, self._times = Ledger(), 1
        self._now = Counter(
            weights=self.transfers.stored_bytes(held),
            optimizer=sum(self.update.state[unit] for unit in units),
            gradients=0,
            gathered=self._copies(path for path in held if plan.keeps_copy(plan.tensors[path])),
            activations=0,
            buffers=0,
        )
        self._live: dict[tuple[object, ...], tuple[str, int]] = {}
        self._unreduced: set[str] = set()
        self._scattered: set[str] = set()
        self._arriving: dict[int, Moves] = {}
        self._settled = 0
        for step in program(plan, pp_index, count, train=True):
            if isinstance(step, Forward | Backward | Send | Receive):
                self._times = 1 + (self.microbatches - count) * (step.microbatch == count // 2)
            match step:
                case Forward(piece, microbatch):
                    self._forward(piece, microbatch)
                case Backward(piece, microbatch):
                    self._backward(piece, microbatch)
                case Gather(bucket):
                    self._start_gather(bucket)
                case Release(bucket):
                    self._drop("weights", bucket)
                case Reduce(bucket, final):
                    self._start_reduce(bucket, final)
                case Send(piece, microbatch, gradient) | Receive(piece, microbatch, gradient):
                    self._link(piece, microbatch, gradient, isinstance(step, Send))
        self._times = 1
        self._finish(held, units)
        return self._ledger

    def _forward(self, piece: int, microbatch: int) -> None:
        cost, edge = self.costs[piece].forward, len(self.pieces[piece + 1].inputs)
        self._run(piece, cost)
        # Under gpipe every microbatch is held, also those that are left out here.
        copies = self._times if self.plan.schedule == "gpipe" and self.plan.mesh.pp > 1 else 1
        self._hold("activations", copies * sum(cost.outputs[:edge]), "x", piece + 1, microbatch)
        self._hold("activations", copies * sum(cost.outputs[edge:]), "saved", piece, microbatch)
        if self.pieces[piece].backward is None:
            self._drop("x", piece, microbatch)

    def _backward(self, piece: int, microbatch: int) -> None:
        graphs, paths, cost = self.pieces[piece], self.plan.reads[piece], self.costs[piece].backward
        self._add_gradients([paths[index] for index in graphs.added])
        self._run(piece, cost)
        self._add_gradients([paths[index] for index in graphs.fresh])
        for key in (("x", piece), ("saved", piece), ("dx", piece + 1)):
            self._drop(*key, microbatch)
        self._hold("activations", sum(cost.outputs[: len(cost.outputs) - len(graphs.fresh)]), "dx", piece, microbatch)

    def _run(self, piece: int, cost: GraphCost) -> None:
        for bucket in [
            bucket for bucket in self._arriving if set(self.plan.buckets[bucket]) & set(self.plan.reads[piece])
        ]:
            self._note()
            del self._arriving[bucket]
            self._drop("gather", bucket)
        self._note(activations=cost.peak)
        for collective, count in cost.collectives.items():
            self._ledger.inside[collective] += count * self._times

    def _add_gradients(self, paths: Sequence[str]) -> None:
        if new := tuple(path for path in paths if path not in self._unreduced):
            self._unreduced.update(new)
            self._now["gradients"] += 4 * self._numel(new, "compute")

    def _start_gather(self, bucket: int) -> None:
        plan, paths, tensors = self.plan, self.plan.buckets[bucket], self.plan.tensors
        copied = (path for path in paths if plan.is_copied(tensors[path]) and not plan.keeps_copy(tensors[path]))
        prepared = sum(self.costs[piece].prepared for piece in {tensors[path].readers[-1] for path in paths})
        self._hold("gathered", self._copies(copied) + prepared, "weights", bucket)
        self._arriving[bucket] = moves = self._gather(paths)
        self._hold("buffers", moves.buffers, "gather", bucket)
        self._count(moves)

    def _copies(self, paths: Iterable[str]) -> int:
        return self._numel(tuple(paths), "compute") * self.plan.precision.compute.itemsize

    def _start_reduce(self, bucket: int, final: bool) -> None:
        paths = tuple(routes.moving(self.plan, (p for p in self.plan.buckets[bucket] if p in self._unreduced), final))
        self._unreduced.difference_update(paths)
        moves = self._reduce(paths, final)
        self._count(moves)
        self._settle()
        whole = 4 * self._numel(paths, "compute")
        self._note(buffers=whole if moves.buffers else 0)
        self._now["gradients"] -= (
            whole + 4 * self._numel(tuple(p for p in paths if p in self._scattered), "storage") * final
        )
        if final:
            self._settled = self.plan.precision.storage.itemsize * self._numel(paths, "optimizer")
        else:
            self._settled = 4 * self._numel(tuple(path for path in paths if path not in self._scattered), "storage")
            self._scattered.update(paths)
        self._hold("buffers", moves.buffers, "reduce")
        if not moves.buffers:
            self._settle()

    def _settle(self) -> None:
        """The last reduction ends when the next begins."""
        self._note()
        self._drop("reduce")
        self._now["gradients"] += self._settled
        self._settled = 0

    def _link(self, piece: int, microbatch: int, gradient: bool, sends: bool) -> None:
        sizes = [
            prod(v.local) * v.dtype.itemsize for v in self.pieces[piece].inputs if v.differentiable or not gradient
        ]
        key = "dx" if gradient else "x", piece, microbatch
        self._drop(*key) if sends else self._hold("activations", sum(sizes), *key)
        cause = "pass gradients back" if gradient else "pass activations on"
        self._count(Moves([Collective("send" if sends else "receive", "pp", size, cause) for size in sizes]))

    def _finish(self, held: Sequence[str], units: set[tuple[int, ...]]) -> None:
        plan, transfers = self.plan, self.transfers
        self._note()
        self._settle()
        self._count(
            transfers.scalars(sum(prod(each.shape) for each in tree.leaves(self.pieces[-1].outputs)), "sum the loss")
        )
        trained = [path for path in held if plan.tensors[path].trainable]
        ends = [transfers.tie(trained), *(transfers.share([p for p in each if p in held]) for each in plan.buckets)]
        for moves in (
            *ends,
            *(transfers.scalars(count, "the optimizer's tree-wide sums") for count in self.update.sums),
        ):
            self._count(moves)
        self._note(buffers=ends[0].buffers)
        parts = self._numel(tuple(routes.shared_updates(plan, trained)), "optimizer") * plan.precision.storage.itemsize
        work = [cost for unit in units for cost in self.update.work.get(unit, ())]
        sharing = sum(sorted(moves.buffers for moves in ends[1:])[-2:])
        self._note(buffers=parts + max([sharing, *(cost.peak for cost in work)]))
        for collective, count in (each for cost in work for each in cost.collectives.items()):
            self._ledger.between[collective._replace(cause=f"the optimizer: {collective.cause}")] += count

    def _count(self, moves: Moves) -> None:
        for collective in moves.collectives:
            self._ledger.between[collective] += self._times

    def _hold(self, kind: str, size: int, *key: object) -> None:
        self._live[key] = kind, size
        self._now[kind] += size

    def _drop(self, *key: object) -> None:
        kind, size = self._live.pop(key, ("buffers", 0))
        self._now[kind] -= size

    def _note(self, **briefly: int) -> None:
        if self._now.total() + sum(briefly.values()) > self._ledger.peak:
            self._ledger.memory = {kind: size + briefly.get(kind, 0) for kind, size in self._now.items()}
