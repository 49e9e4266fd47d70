"""The optimizer's half of a step, run in place on this rank's shards."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from ftrain.compiler.treewise import TreeProgram
from ftrain.compiler.update import compile_init, compile_update, first_counters
from ftrain.core import tree
from ftrain.core.state import State
from ftrain.core.torch_internals import clone_each, copy_each
from ftrain.core.tree import Tree
from ftrain.optim import Transform
from ftrain.plan.plan import Plan
from ftrain.plan.program import ShareUpdate, update_program
from ftrain.runtime import buckets
from ftrain.runtime.buckets import Task
from ftrain.runtime.executor import named_range
from ftrain.runtime.forward_backward import Inputs, Sums
from ftrain.runtime.graph_cache import GraphCache
from ftrain.runtime.local_state import LocalState
from ftrain.runtime.treewise import rounding_keys, run_treewise
from ftrain.runtime.weights import optimizer_parts
from ftrain.runtime.world import World


class Updater:
    """The compiler and runner of the optimizer's `init` and `update` on this rank's shards."""

    def __init__(self, plan: Plan, optimizer: Transform, world: World, run: GraphCache) -> None:
        self.plan, self.optimizer, self.world, self._run = plan, optimizer, world, run
        self._instructions = update_program(plan, world.place["pp"])
        self._programs: dict[Hashable, TreeProgram] = {}

    @cached_property
    def _init(self) -> TreeProgram:
        return compile_init(self.plan, self.optimizer, self.world.where)

    @property
    def slots(self) -> Tree:
        """The shape and layout of each tensor of the optimizer's state."""
        return self._init.outputs["opt"]

    def init(self, stored: Mapping[str, Tensor], seed: int) -> Tree[Tensor]:
        """Returns the optimizer's starting state, given this rank's shards of the weights."""
        world, program = self.world, self._init
        tensors = {path: world.empty(slot) for path, slot in tree.flatten(program.outputs).items()}
        given = tree.flatten(optimizer_parts(self.plan, world, stored), "params")
        rounding = world.uploaded(rounding_keys(program, seed, 0))
        for path, x in run_treewise(program, tensors | given, rounding, world, GraphCache(None)).items():
            tensors[path].copy_(x)
        return tree.map_with_path(lambda path, slot: world.placed(tensors[path], slot), program.outputs)["opt"]

    def program(self, terms: Mapping[str, tuple[int, ...]], writes_copies: bool = False) -> TreeProgram:
        """Returns the compiled update for a loss whose sums have the shapes in `terms`."""
        if (kind := (writes_copies, *terms.items())) not in self._programs:
            where = self.world.where
            self._programs[kind] = compile_update(self.plan, self.optimizer, self.slots, terms, where, writes_copies)
        return self._programs[kind]

    def counters(self, state: State) -> Sums:
        """Returns the state's metrics that carry over from step to step, or their starting values if it has none."""
        return {
            name: state.metrics[name] if name in state.metrics else torch.full((), x, device=self.world.device)
            for name, x in first_counters(self.plan).items()
        }

    def inputs(self, program: TreeProgram, state: State) -> Inputs:
        """Returns the tensors that `apply` needs for this step: the counters and the keys for stochastic rounding."""
        return {"counters": self.counters(state), "rounding": rounding_keys(program, state.seed, state.step)}

    def apply(
        self, program: TreeProgram, held: LocalState, inputs: Inputs, totals: Sums, gradients: Sums, copies: Sums
    ) -> Sums:
        """Updates `held` and `copies` in place, and returns the step's metrics."""
        parts = optimizer_parts(self.plan, self.world, held.trained)
        groups = {
            "params": parts,
            "tracked": {path: x for path, x in held.trained.items() if path not in parts},
            "grads": gradients,
            "totals": totals,
            "metrics": inputs["counters"],
            "copies": copies,
        }
        tensors = {f"{name}.{path}": x for name, group in groups.items() for path, x in group.items()} | held.opt
        sharing: Task[None] | None = None
        with named_range("update"):
            for instruction in self._instructions:
                if isinstance(instruction, ShareUpdate):
                    # Each starts before the one before it is waited for.
                    dims, place = instruction.exchange.dims, self.world.place["dp"]
                    next(task := buckets.all_gather(parts, dims, held.trained, self.world.group("dp"), place))
                    if sharing:
                        buckets.finish(sharing)
                    sharing = task
                else:
                    shared = self._update(program, tensors, held, inputs["rounding"])
            if sharing:
                buckets.finish(sharing)
        if self._run.take_made_flag():
            self.plan.backend.after_compiling()
        return {name: shared[f"metrics.{name}"] for name in program.outputs["metrics"]}

    def _update(self, program: TreeProgram, tensors: Sums, held: LocalState, rounding: Tensor | None) -> Sums:
        shared = run_treewise(program, tensors, self.world.uploaded(rounding), self.world, self._run)
        # A result may be one of the old tensors, which are about to be overwritten.
        old = set(map(id, held.opt.values()))
        passed_on = [path for path, x in shared.items() if id(x) in old]
        shared |= zip(passed_on, clone_each([shared[path] for path in passed_on]), strict=True)
        paths = [path for path in shared if path in held.opt]
        copy_each([held.opt[path] for path in paths], [shared[path] for path in paths])
        return shared
