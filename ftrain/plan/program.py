"""One rank's step as a list of instructions. The runtime follows it and decides nothing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ftrain.plan.plan import Plan
from ftrain.plan.schedule import Transfer, Work, timeline


@dataclass(frozen=True)
class Forward:
    piece: int
    microbatch: int


@dataclass(frozen=True)
class Backward:
    """The last piece has no Forward in training: its Backward makes the loss as well."""

    piece: int
    microbatch: int


@dataclass(frozen=True)
class Link:
    """The input of `piece`, or its gradient, on its way to or from the rank at pp coordinate `peer`."""

    piece: int
    microbatch: int
    gradient: bool
    peer: int


class Send(Link): ...


class Receive(Link): ...


@dataclass(frozen=True)
class Gather:
    bucket: int


@dataclass(frozen=True)
class Release:
    bucket: int


@dataclass(frozen=True)
class Reduce:
    """Sums a bucket's gradients over the axes that store it; if `final`, over its replicas too."""

    bucket: int
    final: bool


Instruction = Forward | Backward | Send | Receive | Gather | Release | Reduce


def program(plan: Plan, pp_index: int, microbatches: int, train: bool) -> list[Instruction]:
    steps = list(_steps(plan, pp_index, microbatches, train))
    bucket_of = {path: bucket for bucket, paths in enumerate(plan.buckets) for path in paths}
    needs = [sorted({bucket_of[path] for path in paths}) for paths in plan.reads]
    passes = [(index, step) for index, step in enumerate(steps) if isinstance(step, Forward | Backward)]
    turns = defaultdict(list)
    last_backward: dict[int, dict[int, int]] = defaultdict(dict)
    for turn, (index, step) in enumerate(passes):
        for bucket in needs[step.piece]:
            turns[bucket].append(turn)
            if isinstance(step, Backward):
                last_backward[bucket][step.microbatch] = index

    before: dict[int, list[Instruction]] = defaultdict(list)
    after: dict[int, list[Instruction]] = defaultdict(list)
    for bucket, uses in turns.items():
        for first, last in _stays(uses, plan.reshard):
            # One pass early, so that the gather overlaps that pass's compute.
            before[passes[max(0, first - 1)][0]].append(Gather(bucket))
            after[passes[last][0]].append(Release(bucket))
    for bucket, ends in last_backward.items():
        *earlier, final = sorted(ends.values())
        for index in [*earlier, final] if plan.reshard else [final]:
            after[index].append(Reduce(bucket, final=index == final))
    return [each for index, step in enumerate(steps) for each in (*before[index], step, *after[index])]


def _stays(uses: list[int], reshard: bool) -> Iterator[tuple[int, int]]:
    """The stretches for which a bucket stays gathered. A gap too short to prefetch in is bridged."""
    first = uses[0]
    for use, following in zip(uses, [*uses[1:], None], strict=True):
        if following is None:
            yield first, use
        elif reshard and following - use > 2:
            yield first, use
            first = following


def _steps(plan: Plan, pp_index: int, microbatches: int, train: bool) -> Iterator[Instruction]:
    pp, last = plan.mesh.pp, len(plan.reads) - 1
    for event in timeline(plan.schedule, pp, len(plan.stages), microbatches, train):
        match event:
            case Work(stage, microbatch, backward) if stage % pp == pp_index:
                pieces = plan.stages[stage]
                if backward:
                    yield from (Backward(piece, microbatch) for piece in reversed(pieces))
                else:
                    yield from (Forward(piece, microbatch) for piece in pieces if piece < last or not train)
            case Transfer(Work(stage, microbatch, backward)):
                piece = plan.stages[max(stage, event.destination)].start
                if stage % pp == pp_index:
                    yield Send(piece, microbatch, backward, event.destination % pp)
                if event.destination % pp == pp_index:
                    yield Receive(piece, microbatch, backward, stage % pp)
