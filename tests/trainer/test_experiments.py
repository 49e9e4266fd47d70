"""Batch ramps, shares of a run, branches, norms and `ftrain compare`."""

import json
import shutil

import pytest
import torch

import ftrain as ft
from tests.support.parity import Case
from tests.support.runs import assert_same_run, curve, invoke, lines, run, saved, write_spec

RAMP = "train.batch=[[0,4],[2,8],[4,12]]"


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path)


def test_a_ramp_takes_the_same_rows_in_order_and_keeps_its_budget_through_a_resume_on_another_mesh(spec):
    keys = RAMP, "train.tokens=480", "optimizer.schedule=linear", "optimizer.warmup=0", "optimizer.lr=0.01"
    straight = run(spec, "straight", *keys)
    rows = [4, 8, 16, 24, 36, 48, 60]
    assert [line["tokens"] // 8 for line in lines(straight)] == rows
    assert [line["lr"] for line in lines(straight)] == pytest.approx([0.01 * (1 - n / 60) for n in [0, *rows[:-1]]])
    ramped, even = (torch.cat([b["tokens"] for b in ft.from_spec(spec, *each).batches()]) for each in (keys, ()))
    assert torch.equal(ramped, even[:60])
    run(spec, "run", *keys, "train.stop_at=3")
    assert_same_run(run(spec, "run", *keys, "mesh.fsdp=2"), straight, tolerance=1e-4)


def test_warm_up_and_cool_down_are_shares_of_the_run(spec):
    keys = (
        "train.steps=8",
        "optimizer.lr=1",
        "optimizer.schedule=wsd",
        "optimizer.warmup=0.25",
        "optimizer.cooldown=0.5",
    )
    assert [line["lr"] for line in lines(run(spec, "run", *keys))] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("more", [[], ["train.trainable=['blocks.1.*']"]], ids=["whole", "partly frozen"])
def test_a_cool_down_from_a_branch_is_the_straight_run_and_outlives_its_trunk(spec, more, monkeypatch):
    monkeypatch.chdir(spec.parent)
    cooling = *more, "optimizer.schedule=wsd", "optimizer.cooldown=0.5"
    straight = run(spec, "straight", *cooling)
    trunk = run(spec, "trunk", *more, "optimizer.schedule=constant", "checkpoint.every=3")
    start = "checkpoint.start=trunk/checkpoints/step-00000003"
    run(spec, "branch", *cooling, start, "train.stop_at=4")
    shutil.rmtree(str(trunk))
    branch = run(spec, "branch", *cooling, start)
    assert curve(branch) == curve(straight)[3:]
    torch.testing.assert_close(saved(branch), saved(straight), rtol=0, atol=0)


def test_a_branch_that_cannot_be_is_refused_by_its_cause(spec):
    start = f"checkpoint.start={run(spec, 'trunk', 'train.steps=1')}"
    for out, keys, message in [
        ("a", [start, "seed=1"], "cannot go on from .* seed was 0"),
        ("b", [start, "train.steps=1"], "make it longer"),
        ("c", ["checkpoint.start=nowhere"], "no checkpoint at"),
        ("trunk", [start], "checkpoint.start was not set"),
        ("d", ["train.batch=[[1,4]]"], "no ramp"),
        ("e", ["optimizer.cooldown=0.1"], "wsd"),
    ]:
        with pytest.raises(ft.UserError, match=message):
            run(spec, out, *keys)


def test_norms_are_each_pieces_own():
    case = Case(optimizer="adamw", clip=0.1, options={"norms": True})
    init, step = case.compile()
    _, grads = step.value_and_grad(before := init(), case.batch(0))
    after = step(before, case.batch(0))
    moved = ft.tree.map(torch.sub, after.params, before.params)
    for kind, values in {"grad": grads, "weight": after.params, "update": moved}.items():
        expected = torch.cat([x.flatten() for x in ft.tree.leaves(values["blocks"][1])]).norm()
        torch.testing.assert_close(after.metrics[f"{kind}_norm/blocks.1"], expected, rtol=1e-4, atol=0)


def test_compare_shows_what_differs_and_what_came_of_it(spec):
    runs = run(spec, "a", "train.steps=3"), run(spec, "b", "train.steps=3", "optimizer.lr=0.05")
    found = json.loads(invoke("compare", *runs, "--json"))
    assert list(found["differences"]) == ["optimizer.lr"] and found["differences"]["optimizer.lr"][1] == 0.05
    for out, results, curves in zip(runs, found["results"], found["curves"], strict=True):
        assert curves["loss"] == [[line["step"], line["loss"]] for line in lines(out)]
        assert results["final_loss"] == curves["loss"][-1][1]
    (runs[0] / "results.json").unlink()
    shown = invoke("compare", *runs)
    assert "has not ended" in shown and {"A", "B"} <= {*"".join(line.partition("|")[2] for line in shown.splitlines())}
    with pytest.raises(ft.UserError, match="folder of a run"):
        invoke("compare", runs[0], spec.parent)
