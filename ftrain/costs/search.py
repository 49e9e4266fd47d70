"""The layouts of a number of devices that fit, by predicted step time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from ftrain.backends.hardware import Hardware
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.costs.estimate import Estimate, Estimator
from ftrain.costs.optimizer import update_cost
from ftrain.optim import Transform
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import REMATS, Plan

# Past this many tokens for a tp rank, a larger microbatch makes no product faster.
_ENOUGH_TOKENS = 8192
# Splitting a row is tried where each rank keeps this many of its tokens, or where nothing else fits.
_LONG = 8192
_MOST_STAGES = 16


@dataclass(frozen=True)
class Choice:
    """The layout settings that the search varies."""

    mesh: Mesh
    zero1: bool = False
    microbatch: int | None = None
    remat: str = "none"


@dataclass(frozen=True)
class Candidate:
    """A layout that fits in memory, with its estimate and its predicted seconds a step."""

    choice: Choice
    estimate: Estimate
    seconds: float


def search(
    make_plan: Callable[[Choice], Plan],
    optimizer: Transform,
    estimator: Estimator,
    devices: int,
    hardware: Hardware,
    microbatch: int | None = None,
    remats: Sequence[str] = REMATS,
) -> list[Candidate]:
    """Returns the layouts that fit, fastest first.

    Each mesh gets its largest microbatch that fits, and more remat only if none does.
    """
    rows, length = tree.leaves(estimator.batch)[0].shape[:2]

    def best(mesh: Mesh, zero1: bool) -> Candidate | None:
        try:
            plan = make_plan(Choice(mesh, zero1))
            share = plan.split(rows)[0] * plan.split(rows)[1]
            plan.spans(length, 0)
        except UserError:
            return None
        if _state_gib(plan, optimizer) > hardware.usable_gib:
            return None
        most = microbatch or max(1, min(plan.split(rows)[1], _ENOUGH_TOKENS * mesh.tp * mesh.cp // length))
        halved = [most >> shift for shift in range(1 if microbatch else most.bit_length())]
        sizes = list(dict.fromkeys(max(n for n in range(1, each + 1) if share % n == 0) for each in halved))

        def fitting(size: int, remat: str) -> Candidate | None:
            try:
                found = estimator(make_plan(choice := Choice(mesh, zero1, size, remat)), optimizer)
            except UserError:
                # A model may use an operator that cannot be split this way.
                if mesh.tp == mesh.cp == 1:
                    raise
                return None
            fits = found.memory_gib <= hardware.usable_gib
            return Candidate(choice, found, found.timing(hardware).seconds) if fits else None

        for remat in remats:
            # The smallest first, so that a mesh that cannot fit costs one trace.
            if smallest := fitting(sizes[-1], remat):
                return next(filter(None, (fitting(size, remat) for size in sizes[:-1])), smallest)
        return None

    for splits_short_rows in (False, True):
        layouts = [
            each
            for each in _layouts(devices, hardware)
            if splits_short_rows == (length // each[0].cp < _LONG and each[0].cp > 1)
        ]
        if found := [candidate for each in layouts if (candidate := best(*each))]:
            return sorted(found, key=lambda candidate: candidate.seconds)
    return []


def _layouts(devices: int, hardware: Hardware) -> Iterator[tuple[Mesh, bool]]:
    divisors = [n for n in range(1, min(devices, max(_MOST_STAGES, hardware.node)) + 1) if devices % n == 0]
    for tp, cp, pp in product(divisors, repeat=3):
        data, rest = divmod(devices, tp * cp * pp)
        if rest or tp > hardware.node or pp > _MOST_STAGES:
            continue
        in_node = max(1, int(hardware.node) // (tp * cp))
        for fsdp in dict.fromkeys((data, 1, in_node if data % in_node == 0 else 1)):
            for zero1 in (False, True) if fsdp == 1 and data > 1 else (False,):
                yield Mesh(pp=pp, dp=data // fsdp, fsdp=fsdp, cp=cp, tp=tp), zero1


def _state_gib(plan: Plan, optimizer: Transform) -> float:
    """Returns the mean GiB of weights, gradients and moments on a rank: a lower bound that needs no trace."""
    trained = [path for path, tensor in plan.tensors.items() if tensor.trainable]
    gradients = plan.numel(trained, "optimizer") * plan.precision.storage.itemsize
    moments = sum(update_cost(plan, optimizer).state.values())
    return (plan.stored_bytes(plan.tensors) + gradients + moments) / plan.mesh.pp / 2**30
