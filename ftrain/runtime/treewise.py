"""Runs a TreeProgram on this rank's shards."""

import torch
from torch import Tensor

from ftrain.compiler.kernels.collectives import start_sum
from ftrain.compiler.treewise import TreeProgram
from ftrain.core import keys
from ftrain.runtime.runner import Runner
from ftrain.runtime.world import World


def run_treewise(
    program: TreeProgram, tensors: dict[str, Tensor], world: World, run: Runner, seed: int, step: int
) -> None:
    """Updates sharded `tensors` in place, and replaces those that every rank holds."""
    units = [name for graph in program.phases[-1].units for group, name in graph.reads if group == "rounding"]
    rounding = {unit: keys.key(seed, "rounding", step, *unit, device=world.device) for unit in units}
    environment: dict[str, dict] = {"tensors": tensors, "rounding": rounding, "sums": {}, "scalars": {}}
    for phase in program.phases:
        # A few scalar operations: compiling them would cost seconds and save microseconds.
        scalars = phase.shared.module.forward(*[environment[group][name] for group, name in phase.shared.reads])
        environment["scalars"] = dict(zip(phase.scalars, scalars, strict=True))
        parts = [part for graph in phase.units for part in run(graph, environment)]
        if phase.sums:
            sums = torch.stack(parts).sum(0) if parts else torch.zeros(len(phase.sums), device=world.device)
            if world.mesh.size > 1:
                sums = start_sum(sums, world.group())()
            environment["sums"] |= dict(zip(phase.sums, sums, strict=True))
    tensors |= {path: environment["scalars"][name] for path, name in program.shared_outputs.items()}
