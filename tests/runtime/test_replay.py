"""Steps replayed from a recording of their operators, as a GPU replays them from a CUDA graph."""

from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import ftrain as ft
from tests.support.gpu import GpuOnCpu, Tape
from tests.support.parity import assert_close_updates
from tests.support.ranks import on_ranks
from tests.support.replaying import Changing, counting_replays, trained_and_replays

QUICK = GpuOnCpu(has_triton=False)


def history(case, cuda_graphs, **options):
    """Every state and evaluation of a run whose sixth step is not finite."""
    options = {"device": QUICK, "cuda_graphs": cuda_graphs} | options
    init, step = replace(case, options=case.options | options).compile()
    state, found, metrics = init(seed=1), [], []
    for number in range(case.steps):
        batch = case.batch(number)
        state = step(state, batch | {"weight": torch.full((case.rows,), torch.inf if number == 5 else 1.0)})
        # Reading the weights at every step would hide a stale compute copy.
        found += [ft.tree.map(torch.clone, [state.opt, state.params if number % 3 == 0 else None])]
        metrics += [
            state.metrics,
            step.evaluate(state, batch | {"weight": torch.ones(case.rows)}) if number > 8 else {},
        ]
    return found, metrics, state.params


@pytest.mark.parametrize(
    ("precision", "donate"),
    [("bf16", True), ("bf16-pure", True), ("fp16", False), pytest.param("fp8", True, marks=pytest.mark.thorough)],
)
def test_a_replayed_run_is_the_ordinary_one_to_the_bit(precision, donate):
    settings = {"dropout": 0.2, "layers": 1, "ffn": 48}
    case = Changing(settings=settings, optimizer="adamw", clip=1.0, rows=4, length=48, steps=14)
    ordinary = history(case, False, precision=precision, donate=donate)
    with counting_replays(Tape) as replay:
        replayed = history(case, True, precision=precision, donate=donate)
    torch.testing.assert_close(replayed, ordinary, rtol=0, atol=0, equal_nan=True)
    assert len({call.args[0] for call in replay.call_args_list}) >= 2 + donate and replay.call_count >= 8
    assert [float(ordinary[1][2 * n]["skipped"]) for n in (4, 5, 13)] == [0, 1, 1]


def test_a_replayed_step_is_pure():
    options = {"device": GpuOnCpu(), "cuda_graphs": True, "precision": "bf16"}
    case = Changing(settings={"dropout": 0.1, "layers": 1}, options=options, rows=2)
    init, step = case.compile()
    states = [init()]
    with counting_replays(Tape) as replay:
        for _ in range(5):
            states.append(step(states[-1], case.batch(0)))
    before = ft.tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, states)
    torch.testing.assert_close(
        ft.tree.flatten(step(states[1], case.batch(0))), ft.tree.flatten(before[2]), rtol=0, atol=0
    )
    torch.testing.assert_close(ft.tree.flatten(states), ft.tree.flatten(before), rtol=0, atol=0, equal_nan=True)
    assert replay.call_count == 3


def test_a_recording_leaves_alone_a_state_that_it_was_not_given():
    options = {"device": QUICK, "cuda_graphs": True, "donate": True, "precision": "bf16"}
    init, step = (case := Changing(settings={"layers": 1}, options=options)).compile()
    first, second = init(), init()
    for _ in range(4):
        first = step(first, case.batch(0))
    for _ in range(4):
        second = step(second, case.batch(0))
    torch.testing.assert_close(ft.tree.flatten(second), ft.tree.flatten(first), rtol=0, atol=0)


@pytest.mark.parametrize(
    "mesh", [{"fsdp": 2, "pp": 2}, pytest.param({"tp": 2, "cp": 2}, marks=pytest.mark.thorough)], ids=str
)
def test_ranks_record_and_replay_together(mesh):
    options = {"device": QUICK, "cuda_graphs": True, "donate": True, "precision": "fp16", "microbatch": 2}
    case = Changing(settings={"tie": True}, mesh=mesh, options=options, rows=8, steps=8)
    results, replays = zip(*on_ranks(case.ranks, trained_and_replays, case), strict=True)
    assert_close_updates(case, results=results)
    assert len(set(replays)) == 1 and replays[0] >= 2


def test_a_capture_that_fails_is_reported_once_and_the_run_goes_on(caplog):
    @dataclass(frozen=True, kw_only=True)
    class Failing(GpuOnCpu):
        def capturer(self):
            capturer = super().capturer()
            capturer.capture = lambda work: Tape(lambda: (work(), torch.ones(()).item()))
            return capturer

    options = {"device": Failing(has_triton=False), "cuda_graphs": True, "donate": True, "precision": "fp16"}
    assert_close_updates(Changing(settings={"layers": 1}, options=options, rows=2, steps=8))
    assert caplog.text.count("could not be captured as a CUDA graph: operation not permitted") == 1


def test_a_step_that_has_no_room_for_a_recording_runs_as_usual():
    @dataclass(frozen=True, kw_only=True)
    class Full(GpuOnCpu):
        def capturer(self):
            return mock.Mock(measure=lambda work: work(), has_room=lambda _: False)

    options = {"device": Full(has_triton=False), "cuda_graphs": True, "donate": True, "precision": "fp16"}
    case = Changing(settings={"layers": 1}, options=options, rows=2, steps=6)
    result, replays = trained_and_replays(case)
    assert_close_updates(case, results=[result])
    assert not replays


def test_evaluation_is_the_same_in_inference_mode_and_after_it():
    case = Changing(settings={"layers": 1}, options={"device": QUICK, "cuda_graphs": True}, rows=2)
    init, step = case.compile()
    state = init()
    with torch.inference_mode():
        inside = [step.evaluate(state, case.batch(0))["loss"] for _ in range(4)]
    assert len({float(loss) for loss in [*inside, step.evaluate(state, case.batch(0))["loss"]]}) == 1
