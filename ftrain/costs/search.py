"""The fastest layouts of a number of devices, by branch and bound on the predicted step time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import inf, isqrt

from ftrain.backends.hardware import Hardware
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.costs.estimate import Estimate, Estimator
from ftrain.costs.optimizer import update_cost
from ftrain.costs.timing import pass_seconds
from ftrain.optim import Transform
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import REMATS, Plan
from ftrain.plan.sharding import expert_parallel_sizes

# A layout is examined unless it is sure to be this much slower than the best, so that there are runners-up to show.
_MARGIN = 1.03
_MOST_STAGES, _LISTED = 16, 6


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
            for ep, zero1 in product(eps[::-1], (False, True)[: 1 + (fsdp < shape.fsdp)]):
                mesh = replace(shape, dp=shape.fsdp // fsdp, fsdp=fsdp, ep=ep)
                yield from (Choice(mesh, zero1, schedule=each) for each in self.schedules[: None if mesh.pp > 1 else 1])

    def sizes(self, share: int) -> list[int]:
        """Returns the microbatches into which a data rank's rows can be cut, the smallest first."""
        return [n for n in _divisors(share) if n <= self.microbatch][-1:] if self.microbatch else _divisors(share)


class Search:
    """A search that leaves a layout out only if a lower bound on its time shows that it cannot be the best."""

    def __init__(
        self, make_plan: Callable[[Choice], Plan], optimizer: Transform, estimator: Estimator, hardware: Hardware,
        space: Space,
    ) -> None:  # fmt: skip
        self.make_plan, self.optimizer, self.estimator = make_plan, optimizer, estimator
        self.hardware, self.space = hardware, space
        self.rows, self.length = tree.leaves(estimator.batch)[0].shape[:2]
        self._found: list[Candidate] = []
        self._floors: dict[tuple[int, int], float] = {}

    def ranked(self) -> list[Candidate]:
        """Returns the layouts that it has examined and that fit, fastest first, each with its best settings."""
        for shape in self.space.shapes(int(self.hardware.node)):
            # More tp or cp only adds collectives.
            milder = (floor for (tp, cp), floor in self._floors.items() if shape.tp % tp == shape.cp % cp == 0)
            if self.rows % shape.fsdp or max(milder, default=0) > self._limit:
                continue
            try:
                plan = self.make_plan(Choice(shape, microbatch=1, remat=self.space.remats[0]))
                plan.spans(self.length, 0)
                if _state_gib(plan, self.optimizer) > self.hardware.usable_gib:
                    continue
                floor = self._floors[shape.tp, shape.cp] = self._floor(plan)
            except UserError:
                # A model may have too few pieces or heads, or use an operator that cannot be split this way.
                if shape.tp == shape.cp == shape.pp == 1:
                    raise
                continue
            for choice in self.space.variants(shape, plan):
                with suppress(UserError):
                    if self._with_bubble(floor, choice, 1) <= self._limit and (best := self._best(choice)):
                        self._found.append(best)
        return sorted(self._found, key=lambda candidate: candidate.seconds)

    def fitting(self, choice: Choice) -> Candidate | None:
        """Returns one layout with its predicted time, or None if it does not fit."""
        found = self.estimator(self.make_plan(choice), self.optimizer)
        fits = found.memory_gib <= self.hardware.usable_gib
        return Candidate(choice, found, found.timing(self.hardware).seconds) if fits else None

    @property
    def _limit(self) -> float:
        return _MARGIN * min(each.seconds for each in self._found) if len(self._found) >= _LISTED else inf

    def _best(self, choice: Choice) -> Candidate | None:
        """Tries ever larger microbatches, each with the least recomputation that makes it fit."""
        best, sizes = None, self.space.sizes(self.rows // choice.mesh.data_ranks)
        if _state_gib(self.make_plan(choice), self.optimizer) > self.hardware.usable_gib:
            return None
        for remat in self.space.remats:
            floor = self._floor(self.make_plan(replace(choice, microbatch=1, remat=remat)))
            while sizes and self._with_bubble(floor, choice, sizes[0]) <= min(
                self._limit, best.seconds if best else inf
            ):
                if (found := self.fitting(replace(choice, microbatch=sizes[0], remat=remat))) is None:
                    break
                best, sizes = found if not best or found.seconds < best.seconds else best, sizes[1:]
            else:
                break
        return best

    def _floor(self, plan: Plan) -> float:
        """Returns the seconds that no size of microbatch saves: products, and the bytes of the pieces' collectives."""
        ideal = replace(self.hardware, memory_gbps=inf, call=0, latency=0)
        by_stage = sum(pass_seconds(plan, self.estimator.traced(plan)[1], ideal)).sum(1)  # type: ignore[union-attr]
        work = sum(seconds * len(plan.schedule.ranks_of(stage)) for stage, seconds in enumerate(by_stage))
        return work / plan.mesh.pp * self.rows / plan.mesh.data_ranks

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
