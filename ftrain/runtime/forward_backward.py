"""A batch through the model, forward and perhaps backward. Each shape of batch is traced once."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ftrain.backends.collectives import Group
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import TraceContext
from ftrain.compiler.pieces import PieceGraphs, microbatch_like, trace_pieces
from ftrain.compiler.probe import check_splittable
from ftrain.core import tree
from ftrain.core.errors import unknown
from ftrain.core.model import step_seed
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan
from ftrain.plan.program import program
from ftrain.runtime import batches
from ftrain.runtime.executable import Executable
from ftrain.runtime.executor import Executor, Microbatch, Watch
from ftrain.runtime.graph_cache import GraphCache
from ftrain.runtime.reuse import make_way
from ftrain.runtime.weights import Paths, Weights
from ftrain.runtime.world import World

_MANY_SHAPES, _MOST_SHAPES = 32, 128

Sums = dict[str, Tensor]
Inputs = dict[str, Any]
"""The trees of tensors that a step reads, by their purpose, such as "batch" and "tables"."""


@dataclass(frozen=True)
class Feed:
    """A batch that the host has checked and prepared. All that differs between steps is in `inputs` and `counts`."""

    executable: Executable
    share: batches.Share
    inputs: Inputs
    """The tensors that must go to the device."""
    counts: np.ndarray
    """The number of entries in use in each table, [microbatch, table]."""
    fallback: Executable | None = None
    """The executable that runs instead, if the tables cannot describe this batch."""


class ForwardBackward:
    """The runner of a rank's forward and backward passes, which caches an Executable for each shape of batch."""

    def __init__(self, plan: Plan, world: World, run: GraphCache) -> None:
        self.plan, self.world, self._run = plan, world, run
        self._traces: OrderedDict[Hashable, list[PieceGraphs]] = OrderedDict()
        self._executables: dict[Hashable, Executable] = {}
        self._constants: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._compared: set[bool] = set()
        self._checked: set[Hashable] = set()

    @cached_property
    def context(self) -> TraceContext:
        world = self.world
        # They are traced as torch's own collectives, which a backend may then replace.
        cp, ep = (Group(world.group(on).name, world.mesh[on]) if world.mesh[on] > 1 else None for on in ("cp", "ep"))
        stages = world.device_mesh(tuple(range(world.mesh.pp))) if self.plan.schedule.shares_head else None
        pp = stages["pp"] if stages else None
        return TraceContext(world.along("tp"), cp, world.place["cp"], ep, pp, self._run.compiler == "inductor")

    def feed(self, state: State, batch: Tree, train: bool) -> Feed:
        """Does the host's part of a step: checks the batch, takes this rank's share, and makes its tables."""
        plan, world = self.plan, self.world
        batch = batches.as_tensors(batch)
        if train not in self._compared and plan.mesh.size > 1:
            batches.check_same_on_all_ranks(batch)
            self._compared.add(train)
        share = batches.take_share(plan, world, batch)
        executable = self._executable(batch, share, train)
        batches.check_ids(batch, executable.id_ranges)
        own = batches.own_positions(plan, world, share)
        inputs: Inputs = {"batch": own, "tables": []}
        if executable.uses_keys:
            inputs["key"] = torch.tensor(step_seed(state.seed, state.step))
        counts = np.zeros((share.microbatches, len(executable.tables)), np.int64)
        for column, (leaf, table) in zip(counts.T, executable.tables, strict=True):
            values = (tree.leaves(share.tensors) if table.reads_whole_rows else own)[leaf]
            if (entries := batches.tabulate(table, values, column)) is None:
                fallback = self._executable(batch, share, train, has_tables=False)
                return Feed(executable, share, inputs | {"tables": []}, counts, fallback)
            inputs["tables"].append(entries)
        return Feed(executable, share, inputs, counts)

    def run(
        self,
        feed: Feed,
        stored: Mapping[str, Tensor],
        scale: Tensor | None,
        watch: Watch | None = None,
        kept: Mapping[Paths, Tensor] | None = None,
    ) -> tuple[Sums, Sums]:
        """Runs the passes, and returns the batch's totals and, in training, this rank's shards of the gradients.

        The gradients are those of the summed loss times `scale`.
        """
        executable, share, inputs = feed.fallback or feed.executable, feed.share, self.world.uploaded(feed.inputs)
        keys = None
        if executable.uses_keys:
            rows = torch.arange(share.rows.start, share.rows.stop, device=self.world.device)
            keys = self.plan.model.row_keys(inputs["key"], rows).unflatten(1, (share.microbatches, -1))
        leaves = zip(*(x.chunk(share.microbatches) for x in inputs["batch"]), strict=True)
        microbatches = [
            Microbatch(
                own,
                None if keys is None else keys[:, number],
                {name: table[number] for name, table in zip(executable.tables, inputs["tables"], strict=True)},
                {name: torch.tensor([count]) for name, count in zip(executable.tables, counts, strict=False)},
            )
            for number, (own, counts) in enumerate(zip(leaves, feed.counts.tolist(), strict=True))
        ]
        if watch:
            dims = zip(inputs["batch"], self.plan.model.sequence_dims(share.tensors), strict=True)
            length = next((x.shape[dim] for x, dim in dims if dim is not None), None)
            watch.begin(executable.pieces, share.microbatches, share.microbatch, length)
        weights = Weights(self.plan, self.world, executable.bucket_stacks, stored, kept or {})
        return Executor(self.world, self._run, executable, weights, microbatches, scale, watch).execute()

    def trace(self, batch: Tree[Tensor | Value], train: bool, has_tables: bool = True) -> list[PieceGraphs]:
        """Returns the graphs of each piece for such a batch. It needs only the shapes, and allocates nothing."""
        kind = _kind(batch, train, has_tables)
        if kind in self._traces:
            return self._traces[kind]
        microbatches, rows = self.plan.split(tree.leaves(batch)[0].shape[0])
        context = replace(self.context, has_tables=has_tables)
        described = microbatch_like(self.plan, batch, rows)
        tracer = partial(trace_pieces, context=context, batch=described, microbatches=microbatches, train=train)
        # Whether tables can describe a batch, and so which traces are dropped and made again, differs between ranks.
        if has_tables and kind not in self._checked:
            self._traces[kind] = self.world.kernel_guard.trace(self.plan, tracer, self.world.hosts)
            self._checked.add(kind)
        else:
            self._traces[kind] = self.world.kernel_guard.trace_alone(self.plan, tracer)
        self._limit_shapes()
        return self._traces[kind]

    def _limit_shapes(self) -> None:
        if len(self._traces) == _MANY_SHAPES and self.world.rank == 0:
            logging.getLogger("ftrain").warning(
                f"step() has been given {_MANY_SHAPES} shapes of batch. Each takes time and memory, and only the last "
                f"{_MOST_SHAPES} are kept. Pad or pack the rows to a few lengths."
            )
        if len(self._traces) > _MOST_SHAPES:
            self._executables.pop(self._traces.popitem(last=False)[0], None)

    def _executable(
        self, batch: Tree[Tensor], share: batches.Share, train: bool, has_tables: bool = True
    ) -> Executable:
        if (kind := _kind(batch, train, has_tables)) not in self._executables:
            make_way()
            plan, pieces = self.plan, self.trace(batch, train, has_tables)
            for path in sorted(plan.model.batch_axes.keys() - tree.flatten(batch).keys()) if train else ():
                raise unknown("tensor in batch_axes", path, tree.flatten(batch))
            rows_are_split = share.microbatches * plan.mesh.data_ranks > 1
            check_splittable(plan, microbatch_like(plan, batch, share.microbatch, whole_rows=True), rows_are_split)
            instructions = program(plan, self.world.place["pp"], share.microbatches, train)
            self._executables[kind] = Executable.of(plan, pieces, instructions, self._constants)
        self._traces.move_to_end(kind)
        return self._executables[kind]


def _kind(batch: Tree[Tensor | Value], *settings: bool) -> Hashable:
    return *settings, *((path, tuple(x.shape), x.dtype) for path, x in tree.flatten(batch).items())
