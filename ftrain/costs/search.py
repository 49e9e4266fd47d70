"""The fastest layouts of a number of devices, by branch and bound on the predicted step time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product
from math import gcd, inf, isqrt
from typing import NamedTuple

import numpy as np

from ftrain.backends.hardware import Hardware
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.costs.estimate import Estimate, Estimator
from ftrain.costs.optimizer import update_cost
from ftrain.costs.timing import pass_seconds, passes_timing
from ftrain.optim import Transform
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import REMATS, Plan
from ftrain.plan.sharding import expert_parallel_sizes

_MOST_STAGES = 16
# Until so many layouts are found, those within this factor of the best are examined too, as runners-up to show.
_LISTED, _MARGIN = 6, 1.15
# A pass's time is not quite linear in its rows, since some kernels work in whole chunks.
_SLACK = 0.997


@dataclass(frozen=True)
class Choice:
    """The layout settings that the search varies."""

    mesh: Mesh
    zero1: bool = False
    microbatch: int | None = None
    remat: str = "none"
    schedule: str = "1f1b"


@dataclass(frozen=True)
class Candidate:
    """A layout that fits in memory, with its estimate and its predicted seconds a step."""

    choice: Choice
    estimate: Estimate
    seconds: float


@dataclass(frozen=True)
class Space:
    """The layouts to choose among: every mesh of `devices` with tp inside a machine, and with these settings."""

    devices: int
    schedules: Sequence[str] = ("1f1b", "zero-bubble")
    remats: Sequence[str] = REMATS
    microbatch: int | None = None
    """The limit on a microbatch, if that is not to be searched."""
    row_unit: int = 0
    """A number that the data ranks must divide beside the batch, such as a ramp's smaller batches."""

    def shapes(self, node: int) -> list[Mesh]:
        """Returns the ways to split a model, with the rest of the devices on fsdp. The mildest come first."""
        sizes = [n for n in _divisors(self.devices) if n <= max(_MOST_STAGES, node)]
        meshes = [
            Mesh(pp=pp, fsdp=self.devices // (tp * cp * pp), cp=cp, tp=tp)
            for tp, cp, pp in product(sizes, repeat=3)
            if self.devices % (tp * cp * pp) == 0 and tp <= node and pp <= _MOST_STAGES
        ]
        return sorted(meshes, key=lambda mesh: (mesh.tp * mesh.cp, mesh.pp))

    def variants(self, shape: Mesh, plan: Plan) -> Iterator[Choice]:
        """Yields the ways to share out the data ranks of one of the `shapes`, each with every schedule."""
        params = plan.model.declared.values()
        for fsdp in _divisors(shape.fsdp)[::-1]:
            eps = expert_parallel_sizes(params, fsdp) if any(each.holds_experts for each in params) else [1]
            for ep, zero1 in product(eps, (False, True)[: 1 + (fsdp < shape.fsdp)]):
                mesh = replace(shape, dp=shape.fsdp // fsdp, fsdp=fsdp, ep=ep)
                yield from (Choice(mesh, zero1, schedule=each) for each in self.schedules[: None if mesh.pp > 1 else 1])

    def sizes(self, share: int) -> list[int]:
        """Returns the microbatches into which a data rank's rows can be cut, the smallest first."""
        return [n for n in _divisors(share) if n <= self.microbatch][-1:] if self.microbatch else _divisors(share)


class _Growth(NamedTuple):
    """What grows with a microbatch's rows, as opposed to what a larger microbatch saves."""

    seconds: float
    """That part of a whole step."""
    gib: float
    """The activations that one more row adds on the mean rank."""


class Search:
    """A search that leaves a layout out only if a lower bound on its time or memory shows that it is not the best.

    The bounds come in order of their price: a milder mesh's, this mesh's from two traces, and the simulated passes.
    """

    def __init__(
        self, make_plan: Callable[[Choice], Plan], optimizer: Transform, estimator: Estimator, hardware: Hardware,
        space: Space,
    ) -> None:  # fmt: skip
        self.make_plan, self.optimizer, self.estimator = lru_cache(8)(make_plan), optimizer, estimator
        self.hardware, self.space = hardware, space
        self.rows, self.length = tree.leaves(estimator.batch)[0].shape[:2]
        self._found: list[Candidate] = []
        self._floors: dict[tuple[int, int, int], float] = {}
        self._growth, self._passes = cache(self._measure_growth), cache(self._simulate_passes)

    def ranked(self) -> list[Candidate]:
        """Returns the layouts that it has examined and that fit, fastest first, each with its best settings."""
        for shape in self.space.shapes(int(self.hardware.node)):
            plain = Choice(shape, remat=self.space.remats[0])
            if gcd(self.rows, self.space.row_unit) % shape.fsdp or self._is_ruled_out(plain):
                continue
            try:
                (plan := self.make_plan(plain)).spans(self.length, 0)
                if _state_gib(plan, self.optimizer) > self.hardware.usable_gib:
                    continue
                # This also records the floor by which the variants, and harsher meshes, are ruled out.
                self._growth(plain)
            except UserError:
                # A model may have too few pieces or heads, or use an operator that cannot be split this way.
                if shape.tp == shape.cp == shape.pp == 1:
                    raise
                continue
            for choice in self.space.variants(shape, plan):
                with suppress(UserError):
                    if not self._is_ruled_out(choice) and (best := self._best(choice)):
                        self._found.append(best)
        return sorted(self._found, key=lambda candidate: candidate.seconds)

    def _is_ruled_out(self, choice: Choice) -> bool:
        """Returns whether a milder mesh is too slow already. More tp, cp or ep only adds work and collectives."""
        mesh = choice.mesh
        milder = (x for (tp, cp, ep), x in self._floors.items() if mesh.tp % tp == mesh.cp % cp == mesh.ep % ep == 0)
        return self._with_bubble(max(milder, default=0), choice, 1) > self._limit

    def fitting(self, choice: Choice) -> Candidate | None:
        """Returns one layout with its predicted time, or None if it does not fit."""
        found = self.estimator(self.make_plan(choice), self.optimizer)
        fits = found.memory_gib <= self.hardware.usable_gib
        return Candidate(choice, found, found.timing(self.hardware).seconds) if fits else None

    @property
    def _limit(self) -> float:
        best = min((each.seconds for each in self._found), default=inf)
        return best if len(self._found) >= _LISTED else _MARGIN * best

    def _best(self, choice: Choice) -> Candidate | None:
        """Tries ever larger microbatches, each with the least recomputation that makes it fit."""
        best, sizes = None, self.space.sizes(self.rows // choice.mesh.data_ranks)
        room = cache(lambda: self.hardware.usable_gib - _state_gib(self.make_plan(choice), self.optimizer))
        for remat in self.space.remats:
            # The passes are the same however the data ranks share the state.
            alike = replace(choice, mesh=replace(choice.mesh, dp=1, fsdp=choice.mesh.data_ranks), zero1=False)
            growth = self._growth(alike := replace(alike, remat=remat))
            while sizes:
                limit, size = min(self._limit, best.seconds if best else inf), sizes[0]
                if self._with_bubble(growth.seconds, choice, size) > limit:
                    return best
                if size * growth.gib > self.hardware.usable_gib:
                    break
                if self._passes(replace(alike, microbatch=size)) <= limit:
                    fits = size * growth.gib <= room()
                    if not (found := fits and self.fitting(replace(choice, microbatch=size, remat=remat))):
                        break
                    best = found if not best or found.seconds < best.seconds else best
                sizes = sizes[1:]
            if not sizes:
                break
        return best

    def _measure_growth(self, choice: Choice) -> _Growth:
        """Takes the difference between the two smallest microbatches. With only one, it counts the products alone."""
        sizes, totals = _divisors(share := self.rows // choice.mesh.data_ranks)[:2], []
        ideal = replace(self.hardware, call=0, latency=0, memory_gbps=self.hardware.memory_gbps if share > 1 else inf)
        for size in sizes:
            plan = self.make_plan(replace(choice, microbatch=size))
            costs = self.estimator.traced(plan)[1]
            by_stage = np.add(*pass_seconds(plan, costs, ideal)).sum(1)
            work = sum(seconds * len(plan.schedule.ranks_of(stage)) for stage, seconds in enumerate(by_stage))
            totals.append(np.array([size, work * share, sum(sum(each.forward.outputs) for each in costs[:-1]) / 2**30]))
        rows, seconds, gib = totals[1] - totals[0] if share > 1 else totals[0] * (1, 1, 0)
        mesh = choice.mesh
        growth = _Growth(_SLACK * seconds / rows / mesh.pp, gib / rows / mesh.pp)
        if choice.remat == self.space.remats[0]:
            self._floors.setdefault((mesh.tp, mesh.cp, mesh.ep), growth.seconds)
        return growth

    def _simulate_passes(self, choice: Choice) -> float:
        """Returns a step's seconds without the update and the weights' collectives."""
        plan = self.make_plan(choice)
        return passes_timing(plan, self.estimator.traced(plan)[1], plan.split(self.rows)[0], self.hardware).seconds

    def _with_bubble(self, floor: float, choice: Choice, microbatch: int) -> float:
        """Adds the least that a pipeline idles: its last rank waits for a forward pass of half-size stages."""
        return floor * (1 + (choice.mesh.pp - 1) * microbatch * choice.mesh.data_ranks / (8 * self.rows))


def _divisors(number: int) -> list[int]:
    return sorted({each for n in range(1, isqrt(number) + 1) if number % n == 0 for each in (n, number // n)})


def _state_gib(plan: Plan, optimizer: Transform) -> float:
    """Returns the mean GiB of weights, gradients and moments on a rank: a lower bound that needs no trace."""
    trained = [path for path, tensor in plan.tensors.items() if tensor.trainable]
    gradients = plan.numel(trained, "optimizer") * plan.precision.storage.itemsize
    moments = sum(update_cost(plan, optimizer).state.values())
    return (plan.stored_bytes(plan.tensors) + gradients + moments) / plan.mesh.pp / 2**30
