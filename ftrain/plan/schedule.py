"""Pipeline schedules: one order of all work and all transfers, of which each rank runs its share.

The order comes from a simulation in which nothing starts before its input exists. Every rank follows
that one order, so the earliest unfinished event always has its ranks waiting for it: there is no
deadlock, even if every send blocks until it is received.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import count

from ftrain.core.errors import UserError, unknown

SCHEDULES = ("1f1b", "gpipe", "interleaved")


@dataclass(frozen=True)
class Pipeline:
    """How a pipeline runs. It changes speed and memory, and no result.

    Args:
        schedule: "1f1b", "gpipe" or "interleaved".
        chunks: How many stages each rank has under "interleaved".
    """

    schedule: str = "1f1b"
    chunks: int = 1

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise unknown("pipeline schedule", self.schedule, SCHEDULES)
        if self.chunks < 1:
            raise UserError(f"pipeline.chunks must be at least 1, not {self.chunks}.")

    def stage_ranks(self, ranks: int, stages: int) -> tuple[int, ...]:
        """Returns the pp coordinate of each stage."""
        return tuple(stage % ranks for stage in range(stages))


@dataclass(frozen=True)
class Work:
    """One stage's forward or backward pass on one microbatch."""

    stage: int
    microbatch: int
    backward: bool


@dataclass(frozen=True)
class Transfer:
    """The sending of the result of `work` to the stage that needs it."""

    work: Work

    @property
    def destination(self) -> int:
        return self.work.stage + (-1 if self.work.backward else 1)


@lru_cache(maxsize=8)
def timeline(schedule: str, stage_ranks: tuple[int, ...], microbatches: int, train: bool) -> list[Work | Transfer]:
    """Orders all work and transfers. A backward pass is taken to last twice as long as a forward one."""
    ranks, stages = max(stage_ranks) + 1, len(stage_ranks)
    own = [[stage for stage, at in enumerate(stage_ranks) if at == rank] for rank in range(ranks)]
    started = {backward: [0] * stages for backward in (False, True)}
    finished = {backward: [0] * stages for backward in (False, True)}
    all_forward_first = schedule == "gpipe" and ranks > 1

    def room(stage: int) -> int:
        # A rank's last stage may hold a microbatch for each rank from here on; its other stages, `ranks - 1` more.
        return ranks - stage_ranks[stage] + (ranks - 1 if stage != own[stage_ranks[stage]][-1] else 0)

    def ready(stage: int, backward: bool) -> bool:
        microbatch = started[backward][stage]
        if backward:
            source = finished[False][stage] if stage == stages - 1 else finished[True][stage + 1]
            return train and microbatch < source and (not all_forward_first or finished[False][-1] == microbatches)
        held = microbatch - started[True][stage]
        has_room = not train or all_forward_first or held < room(stage)
        return has_room and microbatch < (finished[False][stage - 1] if stage else microbatches)

    def urgency(work: Work) -> tuple[bool, int, int]:
        # Microbatches pass through a rank's stages in rounds of `ranks`, which keeps every rank fed.
        return work.backward, work.microbatch // ranks, -work.stage if work.backward else work.stage

    events: list[Work | Transfer] = []
    running: dict[int, tuple[int, Work]] = {}
    for now in count():
        for rank, (end, work) in list(running.items()):
            if end == now:
                del running[rank]
                finished[work.backward][work.stage] += 1
                if 0 <= Transfer(work).destination < stages:
                    events.append(Transfer(work))
        for rank in sorted(set(range(ranks)) - running.keys()):
            options = [
                Work(stage, started[backward][stage], backward)
                for stage in own[rank]
                for backward in (False, True)
                if ready(stage, backward)
            ]
            if options:
                work = min(options, key=urgency)
                started[work.backward][work.stage] += 1
                running[rank] = now + 1 + work.backward, work
                events.append(work)
        if not running:
            break
    return events
