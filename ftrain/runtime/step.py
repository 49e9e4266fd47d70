"""`init` and `step` for a Plan. One process, any mesh, eager and compiled all come through here."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ftrain.compiler.plan import Plan
from ftrain.compiler.treewise import TreeProgram
from ftrain.compiler.update import compile_init, compile_update, first_metrics
from ftrain.core import tree
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.optim import Transform
from ftrain.runtime.executor import Watch, named_range
from ftrain.runtime.host import fastest_products, keep_freed_memory, return_freed_memory
from ftrain.runtime.parameters import Parameters
from ftrain.runtime.passes import Passes
from ftrain.runtime.runner import Backend, Runner
from ftrain.runtime.taps import Taps, with_logits
from ftrain.runtime.treewise import run_treewise
from ftrain.runtime.weights import optimizer_parts, share_updates
from ftrain.runtime.world import World, local

Sums = dict[str, Tensor]


class Step:
    """`state = step(state, batch)`. Graphs are made at the first batch of each shape."""

    def __init__(self, plan: Plan, optimizer: Transform, world: World, backend: Backend | None, donate: bool) -> None:
        self.plan, self.optimizer, self.world, self.donate = plan, optimizer, world, donate
        self.backend, self._run = backend, Runner(backend)
        self.parameters, self.passes = Parameters(plan, world), Passes(plan, world, self._run)
        self._updates: dict[Hashable, TreeProgram] = {}
        # A model large enough to reshard needs its memory back more than it needs to avoid page faults.
        if plan.device == "cpu" and not plan.reshard:
            keep_freed_memory()

    @torch.no_grad()
    def init(self, seed: int = 0, params: Tree[Tensor] | None = None) -> State:
        """The state before step 1. `params`, whole or as a state has them, are copied in place of random ones."""
        own = self.parameters
        return self.start(seed, own.seeded(own.blank(), seed) if params is None else own.adopted(params))

    @torch.no_grad()
    def start(self, seed: int, params: Tree[Tensor]) -> State:
        """The state that takes over `params`, which come from `parameters.blank()`."""
        own = self.parameters
        tensors = {path: self.world.empty(slot) for path, slot in tree.flatten(self._init.outputs).items()}
        tensors |= tree.flatten(optimizer_parts(self.plan, self.world, own.stored(params)), "params")
        run_treewise(self._init, tensors, self.world, Runner(None), seed, 0)
        opt = tree.map_with_path(
            lambda path, slot: self.world.placed(tensors[path].to(self.world.device), slot), self._init.outputs
        )["opt"]
        return State(params, opt, 0, self._first_metrics(), seed)

    @torch.no_grad()
    @fastest_products()
    def __call__(self, state: State, batch: Tree) -> State:
        stored = self.parameters.stored(state.params)
        return self._updated(state, stored, *self.passes.run(state, stored, batch, self._scale(state)))

    @torch.no_grad()
    @fastest_products()
    def value_and_grad(self, state: State, batch: Tree, watch: Watch | None = None) -> tuple[Sums, Tree[Tensor]]:
        """The step's first half: the loss's means with their "count", and the mean loss's gradients."""
        scale = self._scale(state)
        totals, sums = self.passes.run(state, self.parameters.stored(state.params), batch, scale, watch)
        count = torch.where(totals["count"] > 0, totals["count"], 1)
        means = {name: total if name == "count" else total / count for name, total in totals.items()}
        return means, self.parameters.placed_gradients({path: x / (count * scale) for path, x in sums.items()})

    @torch.no_grad()
    @fastest_products()
    def update(self, state: State, grads: Tree[Tensor], metrics: Mapping[str, Tensor] | None = None) -> State:
        """The step's second half: the optimizer, on any gradients shaped like those of `value_and_grad`."""
        scale, own = self._scale(state), self.parameters
        gradients = {
            path: (x * scale).to(self.plan.precision.storage) for path, x in own.local_gradients(grads).items()
        }
        after = self._updated(state, own.stored(state.params), {"count": torch.ones_like(scale)}, gradients)
        given = {name: torch.as_tensor(x, device=self.world.device).float() for name, x in (metrics or {}).items()}
        return replace(after, metrics={"loss": torch.full_like(scale, torch.nan), **after.metrics, **given})

    @torch.no_grad()
    @fastest_products()
    def evaluate(self, state: State, batch: Tree) -> Sums:
        """The batch's sums, "loss" and "count" among them, with no dropout and no gradient."""
        return self.passes.run(state, self.parameters.stored(state.params), batch, None)[0]

    def activations(self, state: State, batch: Tree, piece: int = -1) -> Tree[Tensor]:
        """What enters a piece, by default the last, with no dropout. It is placed as a batch."""
        return self._entering(self.passes, state, batch, range(len(self.plan.reads))[piece])

    def logits(self, state: State, batch: Tree) -> Tensor:
        """Those under the model's `nn.cross_entropy` or `nn.classify`, placed as a batch."""
        return self._entering(self._logit_passes, state, batch, len(self.plan.reads))

    @torch.no_grad()
    @fastest_products()
    def _entering(self, passes: Passes, state: State, batch: Tree, piece: int) -> Tree[Tensor]:
        taps = Taps(passes, lambda index, gradient: index == piece)
        passes.run(state, self.parameters.stored(state.params), batch, None, taps)
        return taps.placed(piece, gradient=False)

    @cached_property
    def _logit_passes(self) -> Passes:
        return Passes(with_logits(self.plan), self.world, self._run)

    def _updated(self, state: State, stored: Mapping[str, Tensor], totals: Sums, gradients: Sums) -> State:
        params, opt, own = state.params, state.opt, self.parameters
        if self.donate:
            state.donate()
        else:
            params, opt = own.copied(params), tree.map(own.copy, opt, self._init.outputs["opt"])
            stored = own.stored(params)
        parts, moments = optimizer_parts(self.plan, self.world, stored), tree.flatten(opt, "opt")
        groups = {
            "params": parts,
            "grads": gradients,
            "totals": totals,
            "metrics": self._first_metrics() | state.metrics,
        }
        tensors = {f"{name}.{path}": x for name, group in groups.items() for path, x in group.items()}
        tensors |= {path: local(x) for path, x in moments.items()}
        update = self._update({name: tuple(x.shape) for name, x in totals.items()})
        with named_range("update"):
            run_treewise(update, tensors, self.world, self._run, state.seed, state.step)
            share_updates(self.plan, self.world, parts, stored)
        if self._run.has_made_graphs():
            return_freed_memory()
        for path in update.shared_outputs.keys() & moments.keys():
            opt = tree.replaced(opt, path.partition(".")[2], tensors[path])
        metrics = {name: tensors[f"metrics.{name}"] for name in update.outputs["metrics"]}
        return State(params, opt, state.step + 1, metrics, state.seed)

    @cached_property
    def _init(self) -> TreeProgram:
        return compile_init(self.plan, self.optimizer, self.world.where)

    def _update(self, terms: dict[str, tuple[int, ...]]) -> TreeProgram:
        if (kind := tuple(terms.items())) not in self._updates:
            opt = self._init.outputs["opt"]
            self._updates[kind] = compile_update(self.plan, self.optimizer, opt, terms, self.world.where)
        return self._updates[kind]

    def _first_metrics(self) -> Sums:
        return {name: torch.full((), x, device=self.world.device) for name, x in first_metrics(self.plan).items()}

    def _scale(self, state: State) -> Tensor:
        """What the loss is multiplied by before it is differentiated."""
        if self.plan.precision.scales_loss:
            return (self._first_metrics() | state.metrics)["loss_scale"]
        return torch.ones((), device=self.world.device)
