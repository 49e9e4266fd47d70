"""A step's seconds: each graph at the hardware's rates, played through the pipeline's schedule."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ftrain.backends.collectives import SWAP
from ftrain.backends.hardware import Hardware
from ftrain.costs.graphs import Collective, GraphCost
from ftrain.costs.ledger import Ledger, PieceCost, simulated
from ftrain.plan.plan import Plan
from ftrain.plan.schedule import Work, timeline

# The shares that are reached: by attention, of large products' rate; and of the peak rates of memory and of a link.
_ATTENTION, _MEMORY, _LINK = 0.6, 0.8, 0.8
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
    """The predicted time of one step, and the pipeline's timeline in it."""

    seconds: float
    bubble: float
    """The share of the passes' time for which the average rank is idle."""
    spans: Sequence[Span]
    """The start and end of each pass of the simulated microbatches."""


def step_timing(
    plan: Plan, costs: Sequence[PieceCost], ledgers: Sequence[Ledger], microbatches: int, hardware: Hardware
) -> Timing:
    ranks, count = plan.mesh.pp, simulated(plan, microbatches)
    lasts = {
        (stage, backward): sum(
            _graph_seconds(plan, costs[piece].backward if backward else costs[piece].forward, hardware)
            for piece in pieces
        )
        for stage, pieces in enumerate(plan.stages)
        for backward in (False, True)
    }
    done: dict[Work, float] = {}
    free, spans = [0.0] * ranks, []
    for work in timeline(plan.schedule, plan.stage_ranks, count, train=True):
        if isinstance(work, Work):
            source = Work(work.stage + (1 if work.backward else -1), work.microbatch, work.backward)
            start = max(free[plan.stage_ranks[work.stage]], done.get(source, 0.0))
            free[plan.stage_ranks[work.stage]] = done[work] = start + lasts[work.stage, work.backward]
            spans.append(Span(work, start, done[work]))
    busy = [
        sum(seconds for (stage, _), seconds in lasts.items() if plan.stage_ranks[stage] == rank)
        for rank in range(ranks)
    ]
    passes = max(free) + (microbatches - count) * max(busy)
    hidden = 0 if plan.backend.is_host else _HIDING * passes
    rest = max(_rest_seconds(plan, ledger, hidden, hardware) for ledger in ledgers)
    return Timing(passes + rest, max(0.0, 1 - microbatches * sum(busy) / ranks / passes) if passes else 0.0, spans)


def _graph_seconds(plan: Plan, cost: GraphCost, hardware: Hardware) -> float:
    rate = hardware.peak(plan.precision) * hardware.efficiency
    attention_rate = _ATTENTION * min(rate, 1e12 * hardware.tflops * hardware.efficiency)
    device = (
        cost.flops / rate
        + cost.attention_flops / attention_rate
        + cost.traffic / (1e9 * _MEMORY * hardware.memory_gbps)
    )
    host = cost.calls * hardware.call
    return (device + host if plan.backend.is_host else max(device, host)) + _seconds(plan, cost.collectives, hardware)


def _rest_seconds(plan: Plan, ledger: Ledger, hidden: float, hardware: Hardware) -> float:
    """Returns the seconds of the transfers that compute does not hide, and of the update's pass over the state."""
    transfers = _seconds(plan, ledger.between, hardware)
    state = 3 * ledger.memory["optimizer"] + 2 * ledger.memory["weights"]
    packing = 3 * sum(
        collective.bytes * count for collective, count in ledger.between.items() if collective.axis != "pp"
    )
    return max(transfers - hidden, 0.05 * transfers) + (state + packing) / (1e9 * _MEMORY * hardware.memory_gbps)


def _seconds(plan: Plan, collectives: Mapping[Collective, int] | Counter, hardware: Hardware) -> float:
    total = 0.0
    for (op, axis, size, _), count in collectives.items():
        ranks = plan.mesh.size if axis == "all" else plan.mesh[axis]
        # Neighbours along an axis lie `stride` ranks apart, and those in one node pool their network links.
        stride = 1 if axis == "all" else plan.mesh.stride(axis)
        together = 1 if axis == "pp" else max(1, hardware.node // stride)
        rate = (
            hardware.link_gbps
            if stride * ranks <= hardware.node
            else min(hardware.link_gbps, together * hardware.network_gbps)
        )
        shares = {"all_gather": ranks - 1, "all_reduce": 2 - 2 / ranks, "send": 0.5, "receive": 0.5, SWAP: 1}
        share, hops = shares.get(op, 1 - 1 / ranks), 1 if axis == "pp" or op == SWAP else (ranks - 1).bit_length()
        total += count * (size * share / (1e9 * _LINK * rate) + hops * hardware.latency)
    return total
