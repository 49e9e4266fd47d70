"""`init` and `step` for a Plan. One process, any mesh, eager and compiled all come through here."""

from collections.abc import Container, Hashable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from ftrain.compiler.lowering import Site
from ftrain.compiler.pieces import trace_pieces
from ftrain.compiler.plan import Plan
from ftrain.compiler.probe import check_splittable
from ftrain.compiler.program import program
from ftrain.compiler.treewise import Slot, TreeProgram
from ftrain.compiler.update import compile_init, compile_update, first_metrics
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.optim import Transform
from ftrain.runtime import batches
from ftrain.runtime.executor import Executable, Execution
from ftrain.runtime.host import fastest_products, keep_freed_memory, return_freed_memory
from ftrain.runtime.runner import Backend, Runner
from ftrain.runtime.treewise import run_treewise
from ftrain.runtime.weights import optimizer_parts, share_updates
from ftrain.runtime.world import World, local


class Step:
    """`state = step(state, batch)`. Graphs are made at the first batch of each shape."""

    def __init__(self, plan: Plan, optimizer: Transform, world: World, backend: Backend | None, donate: bool) -> None:
        self.plan, self.optimizer, self.world, self.donate = plan, optimizer, world, donate
        self.backend, self._run = backend, Runner(backend)
        self._executables: dict[Hashable, Executable] = {}
        self._updates: dict[Hashable, TreeProgram] = {}
        self._slots = {
            path: Slot(tensor.shape, plan.precision.storage, tensor.storage, tensor.owners, tensor.readers)
            for path, tensor in plan.tensors.items()
        }
        self._held = [path for path, slot in self._slots.items() if world.holds(slot)]
        world.form(tensor.owners for tensor in plan.tensors.values())
        # A model large enough to reshard needs its memory back more than it needs to avoid page faults.
        if plan.device == "cpu" and not plan.reshard:
            keep_freed_memory()

    @torch.no_grad()
    def init(self, seed: int = 0, params: Tree[Tensor] | None = None) -> State:
        """The state before step 1. `params`, such as `blank_params()` filled from a file, replace random ones."""
        params = self.seeded(self.blank_params(), seed) if params is None else self._adopted(params)
        slots = tree.flatten(self._init.outputs)
        tensors = {path: self.world.empty(slot) for path, slot in slots.items()}
        tensors |= tree.flatten(optimizer_parts(self.plan, self.world, self._stored(params)), "params")
        run_treewise(self._init, tensors, self.world, Runner(None), seed, 0)
        opt = tree.map_with_path(
            lambda path, slot: self.world.placed(tensors[path].to(self.world.device), slot),
            self._init.outputs,
        )["opt"]
        return State(params, opt, 0, self._first_metrics(), seed)

    def seeded(self, params: Tree[Tensor], seed: int, but: Container[str] = ()) -> Tree[Tensor]:
        """Gives `params` their starting values, `but` for these paths."""
        for path, part in self._stored(params).items():
            if path not in but:
                self.plan.tensors[path].param.fill(part, self.world.where.box(self._slots[path]), seed, path)
        return params

    def blank_params(self) -> Tree[Tensor]:
        """Parameters with their places and memory, and no values yet."""
        world = self.world
        return tree.refill(self.plan.model.params, (world.placed(world.empty(s), s) for s in self._slots.values()))

    @torch.no_grad()
    @fastest_products()
    def __call__(self, state: State, batch: Tree) -> State:
        params, opt, stored = state.params, state.opt, self._stored(state.params)
        metrics, shapes_known = self._first_metrics() | state.metrics, len(self._executables)
        scale = metrics["loss_scale"] if self.plan.precision.scales_loss else torch.ones_like(metrics["loss"])
        totals, gradients = self._execute(state, stored, batch, scale)
        if self.donate:
            state.donate()
        else:
            params = tree.map_with_path(lambda path, x: self._copy(x, self._slots[path]), params)
            opt, stored = tree.map(self._copy, opt, self._init.outputs["opt"]), self._stored(params)

        parts, moments = optimizer_parts(self.plan, self.world, stored), tree.flatten(opt, "opt")
        groups = {"params": parts, "grads": gradients, "totals": totals, "metrics": metrics}
        tensors = {f"{name}.{path}": x for name, group in groups.items() for path, x in group.items()}
        tensors |= {path: local(x) for path, x in moments.items()}
        update = self._update(tuple((name, tuple(x.shape)) for name, x in totals.items()))
        run_treewise(update, tensors, self.world, self._run, state.seed, state.step)
        share_updates(self.plan, self.world, parts, stored)
        if len(self._executables) > shapes_known:
            return_freed_memory()
        for path in update.shared_outputs.keys() & moments.keys():
            opt = tree.replaced(opt, path.partition(".")[2], tensors[path])
        return State(
            params,
            opt,
            state.step + 1,
            {name: tensors[f"metrics.{name}"] for name in update.outputs["metrics"]},
            state.seed,
        )

    @torch.no_grad()
    @fastest_products()
    def evaluate(self, state: State, batch: Tree) -> dict[str, Tensor]:
        """The batch's sums, "loss" and "count" among them, with no dropout and no gradient."""
        return self._execute(state, self._stored(state.params), batch, None)[0]

    def _execute(
        self, state: State, stored: Mapping[str, Tensor], batch: Tree, scale: Tensor | None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        plan, world, train = self.plan, self.world, scale is not None
        batch = batches.as_tensors(batch)
        kind = (train, *((path, x.shape, x.dtype) for path, x in tree.flatten(batch).items()))
        if not any(known[0] == train for known in self._executables) and plan.mesh.size > 1:  # type: ignore[index]
            batches.check_same_on_all_ranks(batch)
        share = batches.take_share(plan, world, batch)
        if kind not in self._executables:
            self._executables[kind] = self._prepare(share, train)
        executable = self._executables[kind]
        batches.check_ids(batch, executable.id_ranges)
        keys = None
        if executable.draws:
            rows = torch.arange(share.rows.start, share.rows.stop, device=world.device)
            keys = plan.model.row_keys(state.seed, state.step, rows).unflatten(1, (share.microbatches, -1))
        microbatches = batches.microbatches(plan, world, share)
        return Execution(plan, world, self._run, executable, stored, microbatches, keys, scale).execute()

    def _prepare(self, share: batches.Share, train: bool) -> Executable:
        plan, world = self.plan, self.world
        cp = world.group("cp") if plan.mesh.cp > 1 else None
        site = Site(world.along("tp"), cp, world.place["cp"], compiled=self._run.backend == "inductor")
        pieces = trace_pieces(plan, site, share.describe(plan.mesh.cp), share.microbatches, train)
        check_splittable(plan, share.describe(1), rows_are_split=share.microbatches * plan.mesh.data_ranks > 1)
        constants = {graph: graph.module() for graph in {piece.constants for piece in pieces}}
        instructions = program(plan, world.place["pp"], share.microbatches, train)
        return Executable(pieces, [constants[piece.constants] for piece in pieces], instructions)

    @cached_property
    def _init(self) -> TreeProgram:
        return compile_init(self.plan, self.optimizer, self.world.where)

    def _update(self, terms: tuple[tuple[str, tuple[int, ...]], ...]) -> TreeProgram:
        if terms not in self._updates:
            opt = self._init.outputs["opt"]
            self._updates[terms] = compile_update(self.plan, self.optimizer, opt, dict(terms), self.world.where)
        return self._updates[terms]

    def _first_metrics(self) -> dict[str, Tensor]:
        return {name: torch.full((), x, device=self.world.device) for name, x in first_metrics(self.plan).items()}

    def _stored(self, params: Tree[Tensor]) -> dict[str, Tensor]:
        flat = tree.flatten(params)
        return {path: local(flat[path]) for path in self._held}

    def _copy(self, x: Tensor, slot: Slot) -> Tensor:
        return self.world.placed(local(x).clone(), slot)

    def _adopted(self, params: Tree[Tensor]) -> Tree[Tensor]:
        """`params` as this plan places them. Whole tensors are copied from, never trained in place."""
        given = tree.flatten(params)

        def adopt(path: str, slot: Slot) -> Tensor:
            if path not in given or tuple(given[path].shape) != slot.shape:
                raise UserError(f"init(params=...) needs a tensor of shape {slot.shape} at {path}.")
            if local(given[path]) is not given[path]:
                return given[path]
            part = self.world.empty(slot)
            if self.world.holds(slot):
                part.copy_(given[path][self.world.where.box(slot).slices])
            return self.world.placed(part, slot)

        return tree.refill(self.plan.model.params, (adopt(*each) for each in self._slots.items()))
