"""A batch through the model, forward and perhaps backward. Each shape of batch is traced once."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ftrain.compiler.lowering import Site
from ftrain.compiler.pieces import PieceGraphs, Value, microbatch_like, trace_pieces
from ftrain.compiler.plan import Plan
from ftrain.compiler.probe import check_splittable
from ftrain.compiler.program import program
from ftrain.core import tree
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.runtime import batches
from ftrain.runtime.executor import Executable, Execution, Watch
from ftrain.runtime.runner import Runner
from ftrain.runtime.world import World


class Passes:
    def __init__(self, plan: Plan, world: World, run: Runner) -> None:
        self.plan, self.world, self._run = plan, world, run
        self._traces: dict[Hashable, list[PieceGraphs]] = {}
        self._executables: dict[Hashable, Executable] = {}
        self._compared: set[bool] = set()

    @cached_property
    def site(self) -> Site:
        world = self.world
        # It is traced as torch's own collectives, which the graph then turns into swaps.
        cp = replace(world.group("cp"), swaps=False) if self.plan.mesh.cp > 1 else None
        return Site(world.along("tp"), cp, world.place["cp"], compiled=self._run.backend == "inductor")

    def run(
        self, state: State, stored: Mapping[str, Tensor], batch: Tree, scale: Tensor | None, watch: Watch | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The loss's sums; and with a `scale`, this rank's part of the gradients of `scale` times the first."""
        plan, world, train = self.plan, self.world, scale is not None
        batch = batches.as_tensors(batch)
        if train not in self._compared and plan.mesh.size > 1:
            batches.check_same_on_all_ranks(batch)
            self._compared.add(train)
        share = batches.take_share(plan, world, batch)
        if (kind := _kind(batch, train)) not in self._executables:
            self._executables[kind] = self._prepare(batch, share, train)
        executable = self._executables[kind]
        batches.check_ids(batch, executable.id_ranges)
        keys = None
        if executable.draws:
            rows = torch.arange(share.rows.start, share.rows.stop, device=world.device)
            keys = plan.model.row_keys(state.seed, state.step, rows).unflatten(1, (share.microbatches, -1))
        microbatches = batches.microbatches(plan, world, share)
        return Execution(plan, world, self._run, executable, stored, microbatches, keys, scale, watch).execute()

    def trace(self, batch: Tree[Tensor | Value], train: bool) -> list[PieceGraphs]:
        """It needs only the batch's shapes, and allocates nothing."""
        if (kind := _kind(batch, train)) not in self._traces:
            microbatches, rows = self.plan.split(tree.leaves(batch)[0].shape[0])
            described = microbatch_like(self.plan, batch, rows)
            self._traces[kind] = trace_pieces(self.plan, self.site, described, microbatches, train)
        return self._traces[kind]

    def _prepare(self, batch: Tree[Tensor], share: batches.Share, train: bool) -> Executable:
        plan, pieces = self.plan, self.trace(batch, train)
        rows_are_split = share.microbatches * plan.mesh.data_ranks > 1
        check_splittable(plan, microbatch_like(plan, batch, share.microbatch, whole_rows=True), rows_are_split)
        constants = {graph: graph.module() for graph in {piece.constants for piece in pieces}}
        instructions = program(plan, self.world.place["pp"], share.microbatches, train)
        return Executable(pieces, [constants[piece.constants] for piece in pieces], instructions)


def _kind(batch: Tree[Tensor | Value], train: bool) -> Hashable:
    return train, *((path, tuple(x.shape), x.dtype) for path, x in tree.flatten(batch).items())
