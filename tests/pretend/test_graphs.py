"""When ftrain captures CUDA graphs, what it does when that fails, and what keeps a step free of waits."""

from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import ftrain as ft
from ftrain.backends.sorting import add_up_rows
from ftrain.runtime.executor import Executor
from tests.support.parity import Case, assert_close_updates, train
from tests.support.pretend import on_pretend_gpu, on_pretend_ranks
from tests.support.pretend.checks import logged_warnings, no_waits_in_warm_steps, no_warnings
from tests.support.pretend.driver import PRETEND
from tests.support.pretend.memory import NAME, allocator
from tests.support.pretend.stream import stream
from tests.support.user_models import UserCase

REPLAYED = {"device": PRETEND, "cuda_graphs": True, "donate": True, "precision": "fp16"}
MIB = 1 << 20


def small(**settings):
    """A case whose batches are all of one kind, and so share one graph."""
    return Case(settings={"layers": 1}, options=REPLAYED, rows=2, mask=lambda targets: targets, **settings)


def scratch(nbytes):
    torch.zeros(nbytes, dtype=torch.uint8, device=NAME)


@on_pretend_gpu
def test_a_graph_is_charged_for_its_own_memory_and_the_peak_stays():
    graphs = PRETEND.capturer()
    allocator.capacity = allocator.reserved() + 12 * MIB
    scratch(8 * MIB)
    peak = allocator.peak

    assert graphs.measure(lambda: scratch(MIB)) == MIB
    assert allocator.peak == peak
    assert graphs.has_room(MIB)
    # This would fit now, but the work that took 8 MiB would not fit again.
    assert not graphs.has_room(5 * MIB)


@on_pretend_gpu
def test_a_step_with_no_room_for_a_graph_runs_as_usual():
    case = small(steps=5)
    before = allocator.allocated()
    expected = train(replace(case, options=REPLAYED | {"cuda_graphs": False}))
    allocator.capacity = before + int(1.1 * (allocator.peak - before))
    with no_warnings():
        assert train(case)[0] == expected[0]
    assert stream.captures == 0


@pytest.mark.parametrize("fault", ["a wait", "an exception"])
@on_pretend_gpu
def test_a_failed_capture_leaves_the_allocator_and_other_graphs_working(fault):
    graphs = PRETEND.capturer()
    counter = torch.zeros((), device=NAME)
    earlier = graphs.capture(lambda: counter.add_(1))
    reserved = allocator.reserved()

    def failing():
        scratch(MIB)
        if fault == "an exception":
            raise torch.OutOfMemoryError("the cause")
        counter.item()

    with pytest.raises(RuntimeError, match=r"the cause|not permitted"):
        graphs.capture(failing)
    assert not allocator.capturing_into
    torch.rand(2, device=NAME)
    later = graphs.capture(lambda: counter.add_(10))
    earlier.replay()
    later.replay()
    assert counter.item() == 11

    graphs.drop_all()
    allocator.empty_cache()
    assert allocator.reserved() <= reserved


@on_pretend_gpu
def test_a_capture_that_fails_is_reported_once_and_the_run_goes_on():
    real = Executor._own_totals

    def reading(executor):
        totals = real(executor)
        totals[0].item()
        return totals

    with mock.patch.object(Executor, "_own_totals", reading), logged_warnings() as messages:
        assert_close_updates(small(steps=6))
    assert len(messages) == 1 and "could not be captured as a CUDA graph: operation not permitted" in messages[0]


@on_pretend_gpu
def test_by_default_eager_inference_is_captured_and_eager_training_is_not():
    case = small()
    for optimizer, captures in ((case.transform(), 0), (None, 1)):
        init, step = ft.compile(case.model(), optimizer, compile=False, donate=True)
        state = init()
        for _ in range(4):
            state = step(state, case.batch(0)) if optimizer else state
            step.evaluate(state, case.batch(0))
        assert stream.captures == captures


@dataclass(frozen=True)
class WithHostConstants(UserCase):
    """A model that keeps tensors on the host: a large table, one that it makes in each call, and some indices."""

    def model(self):
        model = super().model()
        first, *rest = model.pieces
        table = torch.linspace(0, 1, 101 * 11_000).view(101, -1)
        order = torch.arange(8).flip(0)

        def embed(p, x, batch, key):
            carried = first.fn(p, x, batch, key)
            x = carried["x"]
            x = x + table.to(x.device)[batch["tokens"], :1]
            x = x @ torch.ones(8, 8).tril().to(x.device)
            return carried | {"x": x[..., order]}

        return replace(model, pieces=[replace(first, fn=embed), *rest])


@on_pretend_gpu
def test_host_constants_are_uploaded_once():
    case = WithHostConstants(options=REPLAYED | {"precision": "fp32"}, rows=2, steps=4, mask=lambda targets: targets)
    with no_warnings(), no_waits_in_warm_steps():
        assert_close_updates(case)
    assert stream.replays == 2


def _train_and_list_waits(case):
    stream.waits.clear()
    result = train(case)
    return result, [wait for wait in stream.waits if "ftrain.backends" in wait]


def test_a_pass_through_experts_under_ep_waits_once():
    # Each token takes every expert, since rounding may change a choice.
    settings = {"layers": 1, "experts": 4, "experts_per_token": 4, "ffn": 48}
    options = REPLAYED | {"precision": "bf16"}
    case = Case(settings=settings, mesh={"fsdp": 2, "ep": 2}, options=options, rows=2, steps=2)
    results, waits = zip(*on_pretend_ranks(2, _train_and_list_waits, case), strict=True)
    assert_close_updates(case, results=results)
    assert [len(on_rank) for on_rank in waits] == [2 * case.steps] * 2, waits


@on_pretend_gpu
def test_adding_up_cut_rows_does_not_wait():
    rows = torch.tensor([[1.0], [10.0], [100.0]], device=NAME)
    places = torch.tensor([[2, 4], [5, 3], [0, 1]], device=NAME)
    stream.waits.clear()
    sums = add_up_rows(rows, places)
    assert not stream.waits, stream.waits
    assert sums.tolist() == [[100.0], [0.0], [11.0]]
