"""Each rank's program is played with sends and receives that block until the other side is there."""

from collections import deque

import pytest

import ftrain as ft
from ftrain.plan.plan import make_plan
from ftrain.plan.program import Backward, BackwardWeights, Forward, Receive, Send, program
from ftrain.plan.schedule import Work, timeline


def play(plan, microbatches, train=True):
    """Returns the most microbatches whose activations a rank held at once, summed over its stages."""
    last, most = len(plan.reads) - 1, 0
    kinds = Forward | Backward | BackwardWeights | Send | Receive
    queues = [
        deque(i for i in program(plan, rank, microbatches, train) if isinstance(i, kinds))
        for rank in range(plan.mesh.pp)
    ]
    have = [{(0, m, False) for m in range(microbatches)} if rank == 0 else set() for rank in range(len(queues))]
    saved = [set() for _ in plan.reads]
    done, waiting, places = 0, set(), list(zip(plan.stages, plan.schedule.stage_ranks, strict=True))
    firsts = [[pieces.start for pieces, at in places if at == rank] for rank in range(len(queues))]
    while any(queues):
        before = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                match queue[0]:
                    case Forward(piece, m) | Backward(piece, m) if plan.is_shared(piece):
                        # Its collectives block until every rank is there.
                        if any(not other or other[0] != queue[0] for other in queues):
                            break
                        for each, other in enumerate(queues):
                            have[each].remove((piece, m, False))
                            other.popleft() if each != rank else None
                        have[plan.schedule.stage_ranks[-1]].add((piece, m, True))
                        done += not train
                    case Forward(piece, m):
                        have[rank].remove((piece, m, False))
                        have[rank].add((piece + 1, m, False))
                        saved[piece].add(m)
                        most = max(most, sum(len(saved[first]) for first in firsts[rank]))
                        done += piece == last
                    case Backward(piece, m):
                        have[rank].remove((piece, m, False) if piece == last else (piece + 1, m, True))
                        have[rank].add((piece, m, True))
                        if piece < last and not plan.schedule.splits_backward:
                            saved[piece].remove(m)
                        done += piece == 0
                        waiting.add((piece, m))
                    case BackwardWeights(piece, m):
                        waiting.remove((piece, m))
                        saved[piece].discard(m)
                    case Send(piece, m, gradient, peer) if queues[peer][0] == Receive(piece, m, gradient, rank):
                        queues[peer].popleft()
                        assert (piece, m, gradient) in have[rank]
                        have[peer].add((piece, m, gradient))
                    case _:
                        break
                queue.popleft()
        assert sum(map(len, queues)) < before, f"deadlock at {[queue[0] for queue in queues if queue]}"
    assert done == microbatches
    assert not plan.schedule.splits_backward or not waiting
    return most


def plan_for(schedule, pp, chunks, vocab):
    model = ft.models.llama(layers=pp * chunks - 1, vocab=vocab)
    return make_plan(model, ft.Mesh(pp=pp), pipeline=ft.Pipeline(schedule, chunks))


SHAPES = [(schedule, pp, 1) for schedule in ("1f1b", "gpipe") for pp in range(2, 17)]
SHAPES += [("interleaved", pp, chunks) for pp in range(2, 9) for chunks in range(2, 16 // pp + 1)]
SHAPES += [("zero-bubble", pp, 2) for pp in range(2, 17)]


@pytest.mark.parametrize("vocab", [259, 1 << 20])
@pytest.mark.parametrize(("schedule", "pp", "chunks"), SHAPES)
def test_no_schedule_deadlocks_when_sends_block(schedule, pp, chunks, vocab, thorough):
    plan = plan_for(schedule, pp, chunks, vocab)
    assert plan.schedule.shares_head == (vocab > 259)
    for microbatches in range(1, 65) if thorough else {1, pp - 1, pp + 1, 3 * pp}:
        most = play(plan, microbatches)
        assert schedule not in ("1f1b", "zero-bubble") or most <= pp * chunks * (1.5 if vocab > 259 else 1)
    play(plan, pp + 1, train=False)


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 4)])
def test_the_bubble_is_no_larger_than_the_textbook_one(schedule, chunks):
    pp, microbatches, free, ends = 4, 16, [0] * 4, {}
    for work in timeline(ft.Pipeline(schedule, chunks).on(pp), microbatches, train=True):
        if isinstance(work, Work):
            source = Work(work.stage + (1 if work.backward else -1), work.microbatch, work.backward)
            ends[work] = free[work.stage % pp] = max(free[work.stage % pp], ends.get(source, 0)) + 1 + work.backward
    assert max(free) <= 1.03 * 3 * (microbatches * chunks + pp - 1)
