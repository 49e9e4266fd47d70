"""Each rank's program is played with sends and receives that block until the other side is there."""

from collections import deque

import pytest

import ftrain as ft
from ftrain.plan.plan import make_plan
from ftrain.plan.program import Backward, Forward, Receive, Send, program
from ftrain.plan.schedule import Work, timeline


def play(plan, microbatches, train=True):
    """Returns the most microbatches whose activations a stage held at once."""
    last, most = len(plan.reads) - 1, 0
    kinds = Forward | Backward | Send | Receive
    queues = [
        deque(i for i in program(plan, rank, microbatches, train) if isinstance(i, kinds))
        for rank in range(plan.mesh.pp)
    ]
    have = [{(0, m, False) for m in range(microbatches)} if rank == 0 else set() for rank in range(len(queues))]
    saved = [set() for _ in plan.reads]
    done = 0
    while any(queues):
        before = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                match queue[0]:
                    case Forward(piece, m):
                        have[rank].remove((piece, m, False))
                        have[rank].add((piece + 1, m, False))
                        saved[piece].add(m)
                        most, done = max(most, len(saved[piece])), done + (piece == last)
                    case Backward(piece, m):
                        have[rank].remove((piece, m, False) if piece == last else (piece + 1, m, True))
                        have[rank].add((piece, m, True))
                        if piece < last:
                            saved[piece].remove(m)
                        done += piece == 0
                    case Send(piece, m, gradient, peer) if queues[peer][0] == Receive(piece, m, gradient, rank):
                        queues[peer].popleft()
                        have[rank].remove((piece, m, gradient))
                        have[peer].add((piece, m, gradient))
                    case _:
                        break
                queue.popleft()
        assert sum(map(len, queues)) < before, f"deadlock at {[queue[0] for queue in queues if queue]}"
    assert done == microbatches
    return most


def plan_for(schedule, pp, chunks):
    return make_plan(ft.models.llama(layers=pp * chunks - 1), ft.Mesh(pp=pp), pipeline=ft.Pipeline(schedule, chunks))


SHAPES = [(schedule, pp, 1) for schedule in ("1f1b", "gpipe") for pp in range(2, 17)]
SHAPES += [("interleaved", pp, chunks) for pp in range(2, 9) for chunks in range(2, 16 // pp + 1)]


@pytest.mark.parametrize(("schedule", "pp", "chunks"), SHAPES)
def test_no_schedule_deadlocks_when_sends_block(schedule, pp, chunks, thorough):
    plan = plan_for(schedule, pp, chunks)
    for microbatches in range(1, 65) if thorough else {1, 2, pp - 1, pp, pp + 1, 2 * pp + 1, 64}:
        most = play(plan, microbatches)
        assert schedule != "1f1b" or most <= pp
    play(plan, pp + 1, train=False)


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 4)])
def test_the_bubble_is_no_larger_than_the_textbook_one(schedule, chunks):
    pp, microbatches, free, ends = 4, 16, [0] * 4, {}
    for work in timeline(schedule, tuple(range(pp)) * chunks, microbatches, train=True):
        if isinstance(work, Work):
            source = Work(work.stage + (1 if work.backward else -1), work.microbatch, work.backward)
            ends[work] = free[work.stage % pp] = max(free[work.stage % pp], ends.get(source, 0)) + 1 + work.backward
    assert max(free) <= 1.03 * 3 * (microbatches * chunks + pp - 1)
