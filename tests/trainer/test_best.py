"""The best checkpoint, and stopping early."""

import json
import shutil

import pytest

import ftrain as ft
from tests.support.runs import assert_same_run, checkpoints, invoke, lines, run


@pytest.fixture
def overfitting(spec):
    """It learns the letters' shares, and then one batch by heart."""
    return spec, "train.overfit=true", "data.valid=0.2", "eval.every=3", "train.steps=60", "optimizer.lr=0.03"


def test_the_best_is_kept_and_named_and_patience_ends_the_run_also_after_a_resume(overfitting):
    spec_file, *common = (*overfitting, "eval.patience=3", "checkpoint.every=2", "checkpoint.keep=2")
    out = run(spec_file, "straight", *common)
    losses = {line["step"]: line["valid_loss"] for line in lines(out, "valid_loss")}
    best, results = min(losses, key=losses.get), json.loads((out / "results.json").read_text())
    assert (results["best_step"], results["steps"]) == (best, best + 9) and 3 < best < 50
    assert len(checkpoints(out)) == 3 and checkpoints(out)[0] == f"step-{best:08}"
    run(spec_file, "resumed", *common, f"train.stop_at={best + 4}")
    assert_same_run(run(spec_file, "resumed", *common), out)
    assert "A larger eval.patience" in invoke("run", out / "spec.toml")
    moved = shutil.move(out, out.parent / "moved")
    found = json.loads(invoke("eval", moved / "best", "--json"))
    assert (found["step"], found["loss"]) == (best, pytest.approx(losses[best], abs=1e-5))
    (spec_file.parent / "next.toml").write_text('extends = "spec.toml"\nmodel.weights = "moved/best"')
    assert lines(run(spec_file.parent / "next.toml", "next", "data.valid=0.2", "train.steps=1"), "valid_loss")[0][
        "valid_loss"
    ] == pytest.approx(losses[best], abs=1e-5)


def test_saves_for_the_best_neither_pile_up_nor_displace_others(overfitting):
    spec_file, *common = (*overfitting, "train.steps=5", "eval.every=1", "checkpoint.every=2", "checkpoint.keep=0")
    assert checkpoints(run(spec_file, "run", *common)) == [f"step-{step:08}" for step in (2, 4, 5)]
    with pytest.raises(ft.UserError, match="keeps no best"):
        ft.pretrained(str(run(spec_file, "without", "train.steps=1") / "best"))
    with pytest.raises(ft.UserError, match=r"no data\.valid"):
        run(spec_file, "impatient", "eval.patience=1")
