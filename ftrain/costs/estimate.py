"""All the costs of a Plan for a batch, with no ranks, no device and no memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ftrain.backends.collectives import Group
from ftrain.backends.hardware import Hardware
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import TraceContext
from ftrain.compiler.pieces import PieceGraphs, Uncut, microbatch_like, stacking_kind, term_shapes, trace_pieces
from ftrain.compiler.treewise import Unit
from ftrain.core import tree
from ftrain.core.torch_internals import forget_meshes, start_fake_process_group
from ftrain.core.tree import Tree
from ftrain.costs.ledger import Bookkeeper, Ledger, PieceCost, piece_costs
from ftrain.costs.optimizer import update_cost, with_scratch
from ftrain.costs.timing import Timing, step_timing
from ftrain.optim import Transform
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import Plan


@dataclass(frozen=True)
class Estimate:
    """The predicted memory, collectives and FLOPs of one step of a Plan."""

    plan: Plan
    microbatches: int
    costs: Sequence[PieceCost]
    ledgers: Sequence[Ledger]
    """The ledger of a rank at each pp coordinate."""

    @property
    def fullest(self) -> Ledger:
        """The ledger with the highest peak of memory."""
        return max(self.ledgers, key=lambda ledger: ledger.peak)

    @property
    def memory_gib(self) -> float:
        return self.fullest.peak / 2**30

    @property
    def flops(self) -> float:
        """The FLOPs of one step over all ranks, without those that are recomputed or masked."""
        own = [sum(x.flops + x.attention_flops - x.surplus_flops for x in cost.passes) for cost in self.costs]
        mesh, shared = self.plan.mesh, own[-1] * self.plan.schedule.shares_head
        return (sum(own) + shared * (mesh.pp - 1)) * self.microbatches * mesh.size / mesh.pp

    def timing(self, hardware: Hardware) -> Timing:
        return step_timing(self.plan, self.costs, self.ledgers, self.microbatches, hardware)


class Estimator:
    """A maker of Estimates for many layouts of one model.

    Those with equal tp, cp, ep, microbatch and remat share a trace.
    """

    def __init__(self, batch: Tree[Value], fused: bool, context: TraceContext | None = None) -> None:
        """Takes a running rank's `context`, for plans with its tp and cp. Without one, use it in `pretend_ranks`."""
        self.batch, self.fused, self.context = batch, fused, context
        self.update_scratch: dict[Unit, float] = {}
        """What `scratch_per_element` gave, for the estimates that do not trace the update."""
        self._traced: dict[Hashable, tuple[Sequence[PieceGraphs], list[PieceCost]]] = {}
        self._uncut: dict[Hashable, dict[Hashable, Uncut]] = defaultdict(dict)
        self._mesh = cache(_device_mesh)

    def __call__(
        self, plan: Plan, optimizer: Transform, trace_update: bool = False, pieces: Sequence[PieceGraphs] = ()
    ) -> Estimate:
        """Returns the Estimate of `plan`. `pieces` are the plan's own graphs, if they are already traced."""
        plan = plan if self.context else plan.traced_on_host()
        microbatches, _ = plan.split(tree.leaves(self.batch)[0].shape[0])
        pieces, costs = self.traced(plan, pieces)
        if trace_update:
            terms = term_shapes(plan.model, pieces)
            update = update_cost(plan, optimizer, terms, partial(self._stage, plan.mesh), self.fused)
        else:
            update = with_scratch(update_cost(plan, optimizer), plan, self.update_scratch)
        keeper = Bookkeeper(plan, pieces, costs, update, microbatches)
        return Estimate(plan, microbatches, costs, [keeper.ledger(index) for index in range(plan.mesh.pp)])

    def traced(self, plan: Plan, pieces: Sequence[PieceGraphs] = ()) -> tuple[Sequence[PieceGraphs], list[PieceCost]]:
        """Returns the graphs of a plan's pieces with their costs, which is the slow part of an Estimate."""
        plan, mesh = plan if self.context else plan.traced_on_host(), plan.mesh
        microbatches, rows = plan.split(tree.leaves(self.batch)[0].shape[0])
        trained = tuple((tensor.trainable, stacking_kind(plan, tensor)) for tensor in plan.tensors.values())
        sharing, splits = mesh.pp if plan.schedule.shares_head else 1, plan.schedule.splits_backward
        sizes = mesh.tp, mesh.cp, mesh.ep, sharing, rows
        if (
            kind := (sizes, splits, splits or microbatches > 1, plan.remat, plan.precision, trained)
        ) not in self._traced:
            cp, ep = (Group(axis, mesh[axis]) if mesh[axis] > 1 else None for axis in ("cp", "ep"))
            context = self.context or TraceContext(
                self._mesh((("tp", mesh.tp),)), cp, 0, ep, self._mesh((("pp", sharing),)), self.fused
            )
            batch, traces = microbatch_like(plan, self.batch, rows), self._uncut[mesh.tp, mesh.cp, rows, plan.precision]
            pieces = pieces or trace_pieces(plan, context, batch, microbatches, True, traces=traces)
            self._traced[kind] = pieces, piece_costs(plan, pieces, context.axes, self.fused)
        return self._traced[kind]

    def _stage(self, mesh: Mesh, order: tuple[str, ...]) -> DeviceMesh | None:
        return self._mesh(tuple((axis, mesh[axis]) for axis in order if axis != "pp"))


@contextmanager
def pretend_ranks(count: int) -> Iterator[None]:
    """Makes this process rank 0 of a fake process group of `count` ranks, for the length of the block."""
    if count == 1:
        yield
        return
    start_fake_process_group(count)
    try:
        yield
    finally:
        dist.destroy_process_group()
        forget_meshes()


def _device_mesh(sizes: tuple[tuple[str, int], ...]) -> DeviceMesh | None:
    if not (long := {axis: size for axis, size in sizes if size > 1}):
        return None
    shape = torch.Size(long.values())
    return DeviceMesh("cpu", torch.arange(shape.numel()).view(shape), mesh_dim_names=tuple(long))
