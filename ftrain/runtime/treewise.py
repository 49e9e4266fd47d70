"""Runs a TreeProgram on this rank's shards."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ftrain.compiler.treewise import TreeProgram
from ftrain.core import keys
from ftrain.runtime.graph_cache import GraphCache
from ftrain.runtime.world import World


def rounding_keys(program: TreeProgram, seed: int, step: int) -> Tensor | None:
    """Returns a step's keys for stochastic rounding, [units, 2] on the host, or None if nothing is rounded.

    The second column is padding, which aligns each key for compiled kernels.
    """
    seeds = [(keys.seed_of(seed, "rounding", step, *unit), 0) for unit in program.rounded_units]
    return torch.tensor(seeds) if seeds else None


def run_treewise(
    program: TreeProgram, tensors: Mapping[str, Tensor], rounding: Tensor | None, world: World, run: GraphCache
) -> dict[str, Tensor]:
    """Updates sharded `tensors` in place, and returns the results that every rank holds."""
    by_unit = {} if rounding is None else dict(zip(program.rounded_units, rounding[:, 0], strict=True))
    environment: dict[str, Mapping] = {"tensors": tensors, "rounding": by_unit, "sums": {}, "scalars": {}}
    options = world.backend.update_options()
    for phase in program.phases:
        # Where launches are cheap, compiling a few scalar operations would cost seconds and save microseconds.
        scalars = (run if world.backend.fuses else run.eagerly)(phase.shared, environment)
        environment["scalars"] = dict(zip(phase.scalars, scalars, strict=True))
        parts: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for graph, first in zip(phase.units, phase.firsts, strict=True):
            for part in run(graph, environment, options):
                parts[first, first + len(part)].append(part)
        if phase.sums:
            sums = _added(parts, len(phase.sums), world.device)
            if world.mesh.size > 1:
                sums = world.group().start_all_reduce(sums)()
            environment["sums"] = {**environment["sums"], **dict(zip(phase.sums, sums, strict=True))}
    return {path: environment["scalars"][name] for path, name in program.shared_outputs.items()}


def _added(parts: Mapping[tuple[int, int], list[Tensor]], count: int, device: torch.device) -> Tensor:
    """Adds up the units' partial sums, each of which covers a stretch of all `count`."""
    if list(parts) == [(0, count)]:
        return torch.stack(parts[0, count]).sum(0)
    sums = torch.zeros(count, device=device)
    for (start, stop), each in parts.items():
        sums[start:stop].add_(each[0] if len(each) == 1 else torch.stack(each).sum(0))
    return sums
