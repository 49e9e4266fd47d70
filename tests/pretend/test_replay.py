"""Steps that are replayed from CUDA graphs, against the same steps without."""

from dataclasses import replace

import pytest
import torch

import ftrain as ft
from tests.support.parity import assert_close_updates, train
from tests.support.pretend import on_pretend_gpu, on_pretend_ranks
from tests.support.pretend.checks import no_waits_in_warm_steps, no_warnings
from tests.support.pretend.driver import PRETEND
from tests.support.pretend.stream import stream
from tests.support.replaying import Changing


def assert_identical(found, expected):
    def on_host(tree):
        leaves = ft.tree.flatten(tree)
        return {path: x.cpu() if isinstance(x, torch.Tensor) else x for path, x in leaves.items()}

    torch.testing.assert_close(on_host(found), on_host(expected), rtol=0, atol=0, equal_nan=True)


def history(case, cuda_graphs, **options):
    """Every state and evaluation of a run whose sixth step is not finite."""
    options = {"device": PRETEND, "cuda_graphs": cuda_graphs} | options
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
@on_pretend_gpu
def test_a_replayed_run_is_the_ordinary_one_to_the_bit(precision, donate):
    settings = {"dropout": 0.2, "layers": 1, "ffn": 48}
    case = Changing(settings=settings, optimizer="adamw", clip=1.0, rows=4, length=48, steps=14)
    ordinary = history(case, False, precision=precision, donate=donate)
    with no_warnings(), no_waits_in_warm_steps():
        replayed = history(case, True, precision=precision, donate=donate)
    assert_identical(replayed, ordinary)
    assert stream.captures >= 2 + donate and stream.replays >= 8, (stream.captures, stream.replays)
    assert [float(ordinary[1][2 * n]["skipped"]) for n in (4, 5, 13)] == [0, 1, 1]


@on_pretend_gpu
def test_a_replayed_step_is_pure():
    options = {"device": PRETEND, "cuda_graphs": True, "precision": "bf16"}
    case = Changing(settings={"dropout": 0.1, "layers": 1}, options=options, rows=2)
    init, step = case.compile()
    states = [init()]
    for _ in range(5):
        states.append(step(states[-1], case.batch(0)))
    before = ft.tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, states)
    assert_identical(step(states[1], case.batch(0)), before[2])
    assert_identical(states, before)
    assert stream.replays == 4


@on_pretend_gpu
def test_a_graph_leaves_alone_a_state_that_it_was_not_given():
    options = {"device": PRETEND, "cuda_graphs": True, "donate": True, "precision": "bf16"}
    init, step = (case := Changing(settings={"layers": 1}, options=options)).compile()
    first, second = init(), init()
    for _ in range(4):
        first = step(first, case.batch(0))
    for _ in range(4):
        second = step(second, case.batch(0))
    assert_identical(second, first)


def _train_and_count_replays(case):
    before = stream.replays
    with no_warnings(), no_waits_in_warm_steps():
        return train(case), stream.replays - before


@pytest.mark.parametrize(
    "mesh",
    [
        {"fsdp": 2},
        {"pp": 2},
        pytest.param({"fsdp": 2, "pp": 2}, marks=pytest.mark.thorough),
        pytest.param({"tp": 2, "cp": 2}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_ranks_capture_and_replay_together(mesh):
    options = {"device": PRETEND, "cuda_graphs": True, "donate": True, "precision": "fp16", "microbatch": 2}
    case = Changing(settings={"tie": True}, mesh=mesh, options=options, rows=8, steps=8)
    results, replays = zip(*on_pretend_ranks(case.ranks, _train_and_count_replays, case), strict=True)
    assert_close_updates(case, results=results)
    assert len(set(replays)) == 1 and replays[0] >= 2


@on_pretend_gpu
def test_evaluation_is_the_same_in_inference_mode_and_after_it():
    case = Changing(settings={"layers": 1}, options={"device": PRETEND, "cuda_graphs": True}, rows=2)
    init, step = case.compile()
    state = init()
    with torch.inference_mode():
        inside = [step.evaluate(state, case.batch(0))["loss"] for _ in range(4)]
    assert len({float(loss) for loss in [*inside, step.evaluate(state, case.batch(0))["loss"]]}) == 1
