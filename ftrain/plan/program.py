"""One rank's step as a list of instructions. The runtime follows it and decides nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from ftrain.plan import routes
from ftrain.plan.plan import Plan
from ftrain.plan.routes import Exchange
from ftrain.plan.schedule import Transfer, Work, timeline


@dataclass(frozen=True)
class Forward:
    """The instruction to run a piece's forward pass on one microbatch."""

    piece: int
    microbatch: int


@dataclass(frozen=True)
class Backward:
    """The instruction to run a piece's backward pass on one microbatch.

    In training, the last piece has no Forward: its Backward computes the loss as well.
    """

    piece: int
    microbatch: int


@dataclass(frozen=True)
class BackwardWeights:
    """The instruction to make the weights' gradients that a Backward has left for later, as zero-bubble's does."""

    piece: int
    microbatch: int


@dataclass(frozen=True)
class Link:
    """The input of `piece`, or its gradient, on its way to or from the rank at pp coordinate `peer`."""

    piece: int
    microbatch: int
    gradient: bool
    peer: int


class Send(Link):
    """The instruction to send a piece's input, or its gradient, to another stage."""


class Receive(Link):
    """The instruction to receive a piece's input, or its gradient, from another stage."""


@dataclass(frozen=True)
class Gather:
    """The instruction to start making a bucket's compute copies, by all-gathers and casts."""

    bucket: int
    exchanges: tuple[Exchange, ...]


@dataclass(frozen=True)
class Release:
    """The instruction to free a bucket's compute copies."""

    bucket: int


@dataclass(frozen=True)
class Reduce:
    """The instruction to start reducing a bucket's gradients over the ranks.

    They are reduce-scattered to the storage layout and, if it is `final`, summed over the remaining axes too.
    """

    bucket: int
    final: bool
    paths: tuple[str, ...]
    to_storage: tuple[Exchange, ...]
    onward: tuple[Exchange, ...]


@dataclass(frozen=True)
class SumTerms:
    """The instruction to start the all-reduce of the loss and of the pieces' other terms."""


@dataclass(frozen=True)
class SumTied:
    """The instruction to all-reduce the gradients of weights that stages share. It comes last, to stall no stage."""

    exchange: Exchange


@dataclass(frozen=True)
class Update:
    """The instruction to run the optimizer, whose own program holds its tree-wide sums."""


@dataclass(frozen=True)
class ShareUpdate:
    """The instruction to all-gather a bucket's weights over dp, after ZeRO-1 has updated a part on each replica."""

    exchange: Exchange


Instruction = (
    Forward | Backward | BackwardWeights | Send | Receive | Gather | Release | Reduce | SumTerms | SumTied | Update
    | ShareUpdate
)  # fmt: skip


def program(plan: Plan, pp_index: int, microbatches: int, train: bool) -> list[Instruction]:
    """Lists a rank's passes over a batch. In training, `update_program` follows."""
    tied = routes.tied_sums(plan, _trained(plan, plan.tensors, pp_index)) if train else ()
    return [*_passes(plan, pp_index, microbatches, train), *[SumTerms()] * plan.ends_in_loss, *map(SumTied, tied)]


def update_program(plan: Plan, pp_index: int) -> list[Instruction]:
    """Lists the optimizer's half of a rank's step."""
    shared = (routes.shared_updates(plan, _trained(plan, paths, pp_index)) for paths in plan.buckets)
    return [Update(), *(ShareUpdate(each) for exchanges in shared for each in exchanges)]


def _trained(plan: Plan, paths: Iterable[str], pp_index: int) -> list[str]:
    return [path for path in paths if plan.tensors[path].trainable and pp_index in plan.tensors[path].owners]


def _reduce(plan: Plan, bucket: int, pp_index: int, final: bool) -> Reduce:
    """Returns a bucket's Reduce. Unless it is `final`, it takes only the gradients whose reduction frees memory."""
    paths = _trained(plan, plan.buckets[bucket], pp_index)
    paths = [path for path in paths if final or plan.tensors[path].storage != plan.tensors[path].compute]
    onward = routes.reductions(plan, paths) if final else ()
    return Reduce(bucket, final, tuple(paths), tuple(routes.scatters_to_storage(plan, paths)), tuple(onward))


def _passes(plan: Plan, pp_index: int, microbatches: int, train: bool) -> list[Instruction]:
    steps = list(_steps(plan, pp_index, microbatches, train))
    bucket_of = {path: bucket for bucket, paths in enumerate(plan.buckets) for path in paths}
    needs = [sorted({bucket_of[path] for path in paths}) for paths in plan.reads]
    passes = [(index, step) for index, step in enumerate(steps) if isinstance(step, Forward | Backward)]
    turns = defaultdict(list)
    backwards: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for turn, (_, step) in enumerate(passes):
        for bucket in needs[step.piece]:
            turns[bucket].append(turn)
    for index, each in enumerate(steps):
        if isinstance(each, Backward | BackwardWeights):
            for bucket in needs[each.piece]:
                backwards[bucket][each.microbatch].append(index)

    before: dict[int, list[Instruction]] = defaultdict(list)
    after: dict[int, list[Instruction]] = defaultdict(list)
    for bucket, uses in turns.items():
        gather = Gather(bucket, tuple(routes.gathers(plan, plan.buckets[bucket])))
        for first, last in _stays(uses, plan.reshard):
            # One pass early, so that the gather overlaps that pass's compute.
            before[passes[max(0, first - 1)][0]].append(gather)
            after[passes[last][0]].append(Release(bucket))
    for bucket, by_microbatch in backwards.items():
        spans = sorted((indices[-1], indices[0]) for indices in by_microbatch.values())
        partway = [_reduce(plan, bucket, pp_index, final=False)] if plan.reshard else []
        for (end, _), (_, next_start) in pairwise(spans):
            # While the next microbatch is half done, what follows might not give every weight a gradient to reduce.
            after[end] += partway if end < next_start else []
        after[spans[-1][0]].append(_reduce(plan, bucket, pp_index, final=True))
    return [each for index, step in enumerate(steps) for each in (*before[index], step, *after[index])]


def _stays(uses: list[int], reshard: bool) -> Iterator[tuple[int, int]]:
    """Yields the first and last pass of each stretch for which a bucket stays gathered.

    A gap that is too short to prefetch in does not end a stretch.
    """
    first = uses[0]
    for use, following in zip(uses, [*uses[1:], None], strict=True):
        if following is None:
            yield first, use
        elif reshard and following - use > 2:
            yield first, use
            first = following


def _steps(plan: Plan, pp_index: int, microbatches: int, train: bool) -> Iterator[Instruction]:
    schedule, last = plan.schedule, len(plan.reads) - 1
    for event in timeline(schedule, microbatches, train):
        match event:
            case Work(stage, microbatch, backward, weights) if pp_index in schedule.ranks_of(stage):
                pieces = plan.stages[stage]
                if backward:
                    yield from ((BackwardWeights if weights else Backward)(each, microbatch) for each in pieces[::-1])
                else:
                    yield from (Forward(piece, microbatch) for piece in pieces if piece < last or not train)
            case Transfer(Work(stage, microbatch, backward)):
                piece, sender = plan.stages[max(stage, event.destination)].start, schedule.stage_ranks[stage]
                for receiver in (rank for rank in schedule.ranks_of(event.destination) if rank != sender):
                    if sender == pp_index:
                        yield Send(piece, microbatch, backward, receiver)
                    if receiver == pp_index:
                        yield Receive(piece, microbatch, backward, sender)
