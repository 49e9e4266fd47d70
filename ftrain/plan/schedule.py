"""Pipeline schedules: one order of all work and all transfers, of which each rank runs its share.

The order comes from a simulation in which nothing starts before its input exists. Every rank follows
that one order, so the earliest unfinished event always has its ranks waiting for it: there is no
deadlock, even if every send blocks until it is received.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from ftrain.core.errors import UserError, unknown

SCHEDULES = ("1f1b", "gpipe", "interleaved", "zero-bubble")
# How long a transformer's passes take, roughly. Attention has no weights, so the inputs' gradient takes the longest.
_FORWARD, _TO_INPUTS, _TO_WEIGHTS = 5, 6, 4


@dataclass(frozen=True)
class Pipeline:
    """How a pipeline runs. It changes speed and memory, and no result.

    Args:
        schedule: "1f1b", "gpipe", "interleaved" or "zero-bubble".
        chunks: How many stages each rank has under "interleaved".
    """

    schedule: str = "1f1b"
    chunks: int = 1

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise unknown("pipeline schedule", self.schedule, SCHEDULES)
        if self.chunks < 1:
            raise UserError(f"pipeline.chunks must be at least 1, not {self.chunks}.")

    def on(self, ranks: int) -> "Schedule":
        """Returns the Schedule for a pipeline of `ranks`."""
        if ranks == 1:
            return Schedule("1f1b", (0,))
        if self.schedule == "zero-bubble":
            return Schedule(self.schedule, (*range(ranks), *reversed(range(ranks))))
        return Schedule(self.schedule, tuple(range(ranks)) * (self.chunks if self.schedule == "interleaved" else 1))


@dataclass(frozen=True)
class Schedule:
    """Where a pipeline's stages run, and by which rules they take turns."""

    name: str
    stage_ranks: tuple[int, ...]
    """The pp coordinate of each stage. That of a shared stage is the one that keeps its results."""
    shares_head: bool = False
    """Whether the last stage is the head alone, which all ranks run together, each on a part of the vocabulary."""

    def sharing_head(self) -> "Schedule":
        return Schedule(self.name, (*self.stage_ranks, self.stage_ranks[-1]), shares_head=True)

    @property
    def ranks(self) -> int:
        return max(self.stage_ranks) + 1

    @property
    def splits_backward(self) -> bool:
        """Whether weights get their gradients in a pass of their own, which no other stage waits for."""
        return self.name == "zero-bubble"

    @property
    def holds_all(self) -> bool:
        """Whether all forward passes come before any backward pass."""
        return self.name == "gpipe"

    def is_shared(self, stage: int) -> bool:
        return self.shares_head and stage == len(self.stage_ranks) - 1

    def ranks_of(self, stage: int) -> tuple[int, ...]:
        """Returns the pp coordinates that run a stage."""
        return tuple(range(self.ranks)) if self.is_shared(stage) else (self.stage_ranks[stage],)

    def room(self, stage: int) -> int:
        """Returns the most microbatches whose activations a stage may hold."""
        ranks, body = self.ranks, self.stage_ranks[: len(self.stage_ranks) - self.shares_head]
        if self.splits_backward:
            # A rank's two stages together hold as much as the first stage of 1F1B.
            own = 2 * ranks - stage - (stage < ranks)
        else:
            # A rank's last stage holds a microbatch for each rank from here on; its other stages, `ranks - 1` more.
            own = ranks - body[stage] + (ranks - 1) * (body[stage] in body[stage + 1 :])
        # A microbatch's way back takes longer when every rank stops for each head.
        return own + own // 2 * self.shares_head


@dataclass(frozen=True)
class Work:
    """One stage's pass on one microbatch: forward, backward, or the part of that which is for the `weights`."""

    stage: int
    microbatch: int
    backward: bool
    weights: bool = False

    def source(self, stages: int) -> "Work":
        """Returns the work whose result this one takes, which for the first forward pass does not exist."""
        if self.weights:
            return replace(self, weights=False)
        if self.backward and self.stage == stages - 1:
            return replace(self, backward=False)
        return replace(self, stage=self.stage + (1 if self.backward else -1))


@dataclass(frozen=True)
class Transfer:
    """The passing of the result of `work` to the stage that needs it."""

    work: Work

    @property
    def destination(self) -> int:
        return self.work.stage + (-1 if self.work.backward else 1)


@lru_cache(maxsize=16)
def timeline(schedule: Schedule, microbatches: int, train: bool) -> list[Work | Transfer]:
    """Orders all work and transfers, as if all stages were equally large."""
    return _Simulation(schedule, microbatches, train).events()


class _Simulation:
    """A pipeline in which each free rank starts the most urgent work that is ready."""

    def __init__(self, schedule: Schedule, microbatches: int, train: bool) -> None:
        self.schedule, self.microbatches, self.train = schedule, microbatches, train
        self.stages = len(schedule.stage_ranks)
        self.passes = [(False, False), *[(True, False)] * train, *[(True, True)] * (train and schedule.splits_backward)]
        self.started = {(stage, *kind): 0 for stage in range(self.stages) for kind in self.passes}
        self.finished: set[Work] = set()

    def events(self) -> list[Work | Transfer]:
        schedule, ranks = self.schedule, range(self.schedule.ranks)
        own = [[kind for kind in self.started if rank in schedule.ranks_of(kind[0])] for rank in ranks]
        events: list[Work | Transfer] = []
        running: dict[int, tuple[int, Work]] = {}
        while True:
            now = min((end for end, _ in running.values()), default=0)
            for work in dict.fromkeys(running.pop(rank)[1] for rank in list(running) if running[rank][0] == now):
                self.finished.add(work)
                if not work.weights and 0 <= Transfer(work).destination < self.stages:
                    events.append(Transfer(work))
            for rank in (rank for rank in ranks if rank not in running):
                options = (Work(kind[0], self.started[kind], *kind[1:]) for kind in own[rank])
                chosen = min(filter(self._is_ready, options), key=self._urgency, default=None)
                # For shared work, a rank waits until all are free.
                if chosen and running.keys().isdisjoint(together := schedule.ranks_of(chosen.stage)):
                    self.started[chosen.stage, chosen.backward, chosen.weights] += 1
                    running |= dict.fromkeys(together, (now + self._duration(chosen), chosen))
                    events.append(chosen)
            if not running:
                return events

    def _duration(self, work: Work) -> int:
        if work.weights:
            return _TO_WEIGHTS
        return _TO_INPUTS + _TO_WEIGHTS * (not self.schedule.splits_backward) if work.backward else _FORWARD

    def _is_ready(self, work: Work) -> bool:
        schedule, source = self.schedule, work.source(self.stages)
        if self.train and schedule.is_shared(work.stage):
            # The head's loss and gradients are one pass.
            if work.weights or not work.backward:
                return False
            source = source.source(self.stages)
        if work.microbatch == self.microbatches or (source.stage >= 0 and source not in self.finished):
            return False
        if work.backward:
            last = Work(self.stages - 1 - schedule.shares_head, self.microbatches - 1, False)
            return not schedule.holds_all or last in self.finished
        return not self.train or schedule.holds_all or schedule.is_shared(work.stage) or self._has_room(work.stage)

    def _has_room(self, stage: int) -> bool:
        return self.started[stage, False, False] - self.started[stage, *self.passes[-1]] < self.schedule.room(stage)

    def _urgency(self, work: Work) -> tuple[int, ...]:
        if self.schedule.is_shared(work.stage):
            return (-1,)
        if self.schedule.splits_backward:
            # The weights' passes fill the gaps, unless what they would free holds a forward pass up.
            is_more = self.started[work.stage, False, False] < self.microbatches
            order = 2 * work.backward if not work.weights else 1 if is_more and not self._has_room(work.stage) else 3
            return order, work.microbatch, -work.stage
        # Microbatches pass through a rank's stages in rounds, which keeps every rank fed.
        return work.backward, work.microbatch // self.schedule.ranks, -work.stage if work.backward else work.stage
