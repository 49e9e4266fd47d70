"""A step's seconds: each graph at the hardware's rates, played through the pipeline's schedule."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ftrain.backends.collectives import SWAP
from ftrain.backends.hardware import Hardware
from ftrain.costs.graphs import Collective, GraphCost
from ftrain.costs.ledger import Ledger, PieceCost, simulated
from ftrain.plan.plan import Plan
from ftrain.plan.schedule import Work, timeline

# The share of a link's peak rate that is reached.
_LINK = 0.8
# An accelerator hides transfers behind this share of its compute; a CPU's cores do both.
_HIDING = 0.8


@dataclass(frozen=True)
class Span:
    """The predicted start and end, in seconds, of one stage's pass on one microbatch."""

    work: Work
    start: float
    end: float


@dataclass(frozen=True)
class Timing:
    """The predicted seconds of one step, by what the average rank does in them, and the pipeline's timeline."""

    compute: float
    traffic: float
    """The seconds of collectives that no compute hides."""
    idle: float
    spans: Sequence[Span]
    """The start and end of each pass of the simulated microbatches."""

    @property
    def seconds(self) -> float:
        return self.compute + self.traffic + self.idle

    @property
    def bubble(self) -> float:
        """The idle share of the step."""
        return self.idle / self.seconds


def step_timing(
    plan: Plan, costs: Sequence[PieceCost], ledgers: Sequence[Ledger], microbatches: int, hardware: Hardware
) -> Timing:
    passes = passes_timing(plan, costs, microbatches, hardware)
    hidden = 0 if plan.backend.is_host else _HIDING * passes.seconds
    update, exposed = max((_rest_seconds(plan, ledger, hidden, hardware) for ledger in ledgers), key=sum)
    return replace(passes, compute=passes.compute + update, traffic=passes.traffic + exposed)


def passes_timing(plan: Plan, costs: Sequence[PieceCost], microbatches: int, hardware: Hardware) -> Timing:
    """Returns the timing of a step's forward and backward passes alone."""
    schedule, count = plan.schedule, simulated(plan, microbatches)
    compute, waiting = pass_seconds(plan, costs, hardware)
    done: dict[Work, float] = {}
    free, spans = [0.0] * schedule.ranks, []
    for work in timeline(schedule, count, train=True):
        if isinstance(work, Work):
            source, ranks = work.source(len(plan.stages)), schedule.ranks_of(work.stage)
            source = source.source(len(plan.stages)) if schedule.is_shared(work.stage) else source
            start, which = max(done.get(source, 0.0), *(free[rank] for rank in ranks)), work.backward + work.weights
            done[work] = start + compute[work.stage, which] + waiting[work.stage, which]
            free = [done[work] if rank in ranks else each for rank, each in enumerate(free)]
            spans.append(Span(work, start, done[work]))
    runs = np.array([[rank in schedule.ranks_of(stage) for stage in range(len(compute))] for rank in range(len(free))])
    computing, waits = runs @ compute.sum(1), runs @ waiting.sum(1)
    busy = computing + waits
    # The microbatches that were left out each take as long as one in the middle, and at least the busiest rank's work.
    ends = [done[Work(0, microbatch, True)] for microbatch in range(count)]
    rounds = min(schedule.ranks, count // 4)
    period = (ends[count // 4 + rounds] - ends[count // 4]) / rounds if schedule.shares_head and rounds else 0
    passes = max(free) + (microbatches - count) * max(busy.max(), period)
    idle = max(0.0, passes - microbatches * busy.mean())
    return Timing(microbatches * computing.mean(), microbatches * waits.mean(), idle, spans)


def pass_seconds(plan: Plan, costs: Sequence[PieceCost], hardware: Hardware) -> tuple[np.ndarray, np.ndarray]:
    """Returns the seconds of compute, and of waiting for collectives: each [stage, pass], for one microbatch."""
    graphs = {id(each): each for cost in costs for each in cost.passes}
    seconds = {
        key: (_compute_seconds(plan, each, hardware), _seconds(plan, each.collectives, hardware))
        for key, each in graphs.items()
    }
    by_piece = np.array([[seconds[id(each)] for each in cost.passes] for cost in costs])
    by_stage = np.stack([by_piece[pieces.start : pieces.stop].sum(0) for pieces in plan.stages])
    return by_stage[..., 0], by_stage[..., 1]


def _compute_seconds(plan: Plan, cost: GraphCost, hardware: Hardware) -> float:
    attention_peak = min(hardware.peak(plan.precision), 1e12 * hardware.tflops)
    seconds = (
        cost.flops / (hardware.peak(plan.precision) * hardware.efficiency)
        + cost.attention_flops / (attention_peak * hardware.attention_efficiency)
        + cost.traffic / hardware.memory_rate
        + cost.calls * hardware.call
    )
    return seconds / (hardware.cluster_efficiency if plan.mesh.size > 1 else 1)


def _rest_seconds(plan: Plan, ledger: Ledger, hidden: float, hardware: Hardware) -> tuple[float, float]:
    """Returns the seconds of the update's pass over the state, and of the transfers that compute does not hide."""
    transfers, rate = _seconds(plan, ledger.between, hardware), hardware.memory_rate
    state = 3 * ledger.memory["optimizer"] + 2 * ledger.memory["weights"]
    packing = 3 * sum(
        collective.bytes * count for collective, count in ledger.between.items() if collective.axis != "pp"
    )
    return state / rate, max(transfers - hidden, 0.05 * transfers) + packing / rate


def _seconds(plan: Plan, collectives: Mapping[Collective, int] | Counter, hardware: Hardware) -> float:
    total = 0.0
    for (op, axis, size, _), count in collectives.items():
        ranks = plan.mesh.size if axis == "all" else plan.mesh[axis]
        # Neighbours along an axis lie `stride` ranks apart, and those in one node pool their network links.
        stride = 1 if axis == "all" else plan.mesh.stride(axis)
        # An all-to-all is the exception: each rank's own link carries all that it sends.
        together = 1 if axis == "pp" or op == "all_to_all" else max(1, hardware.node // stride)
        rate = (
            hardware.link_gbps
            if stride * ranks <= hardware.node
            else min(hardware.link_gbps, together * hardware.network_gbps)
        )
        shares = {"all_gather": ranks - 1, "all_reduce": 2 - 2 / ranks, "send": 0.5, "receive": 0.5, SWAP: 1}
        if op == "all_to_all" and rate < hardware.link_gbps:
            shares[op] = 1 - max(1, hardware.node // stride) / ranks
        share, hops = shares.get(op, 1 - 1 / ranks), 1 if op in ("send", "receive", SWAP) else (ranks - 1).bit_length()
        total += count * (size * share / (1e9 * _LINK * rate) + hops * hardware.latency)
    return total
