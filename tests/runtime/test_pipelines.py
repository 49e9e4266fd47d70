"""Zero-bubble, and a head that the stages share."""

from dataclasses import replace

import pytest

import ftrain as ft
from tests.runtime.test_gpu_route import on_gpu_route
from tests.support import on_each_rank
from tests.support.accounts import predicted_and_measured
from tests.support.layouts import draw_pipeline
from tests.support.parity import Case, assert_close_updates, assert_parity
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, lines, run, write_spec

ZERO_BUBBLE = {"pipeline": ft.Pipeline("zero-bubble")}


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.thorough) for n in range(60)])
def test_a_random_pipeline_equals_one_process(seed):
    case = draw_pipeline(seed)
    assert_parity(on_gpu_route(case, "fp32") if seed % 2 else case)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("settings", [{"tie": True}, {"vocab": 999}], ids=["tied", "shared head"])
def test_zero_bubble_equals_one_process(settings, compile):
    case = Case(settings=settings | {"layers": 3}, mesh={"pp": 2}, options=ZERO_BUBBLE | {"compile": compile}, steps=2)
    assert_parity(case)
    if not compile and "tie" in settings:
        assert_close_updates(on_gpu_route(replace(case, lora={"targets": ["all"]})))


def test_a_shared_head_samples_as_one_process():
    case = Case(settings={"vocab": 999})
    ids, log_probs, _ = on_each_rank.sampled(case)
    for found in on_ranks(2, on_each_rank.sampled, replace(case, mesh={"pp": 2})):
        assert found[0] == ids and found[1] == pytest.approx(log_probs, abs=1e-4)


def test_a_run_moves_onto_a_shared_head_and_off_it(tmp_path):
    spec, keys = write_spec(tmp_path), ["model.vocab=2000", "data.valid=0.2", "log.norms=true"]
    for mesh, stop in (("fsdp=1", 1), ("pp=2", 4), ("fsdp=1", 6)):
        out = run(spec, "run", *keys, f"mesh={{{mesh}}}", f"train.stop_at={stop}")
    assert_same_run(out, straight := run(spec, "straight", *keys), tolerance=2e-4)
    norms = [[{k: x for k, x in line.items() if "_norm/" in k} for line in lines(each)] for each in (out, straight)]
    assert all(found and found == pytest.approx(expected, rel=1e-3) for found, expected in zip(*norms, strict=True))


def test_the_listed_collectives_of_a_shared_head_are_a_real_steps(tmp_path):
    layout = "mesh.pp=2 pipeline.schedule=zero-bubble model.layers=3 model.width=32 train.batch=4"
    (listed, _), (issued, _) = predicted_and_measured(tmp_path, layout)
    assert listed == issued


def test_zero_bubble_reduces_resharded_gradients_only_between_microbatches():
    options = ZERO_BUBBLE | {"sharding": ft.Sharding(reshard=True), "microbatch": 1}
    assert_parity(
        Case(settings={"layers": 3, "vocab": 2999}, mesh={"pp": 2, "fsdp": 2}, options=options, rows=6, steps=1)
    )
