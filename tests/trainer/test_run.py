import json

import pytest
import torch

import ftrain as ft
from ftrain.core.errors import RunError
from tests.support.outside import imported, random_transformers_model
from tests.support.runs import assert_same_run, checkpoints, lines, run, saved


def test_a_run_folder_has_what_the_manual_says(spec):
    out = run(
        spec,
        "run",
        "mesh.tp=2",
        "mesh.pp=2",
        "data.valid=0.1",
        "eval.every=4",
        "checkpoint.every=2",
        "checkpoint.keep=2",
    )
    assert [line["step"] for line in lines(out)] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in lines(out, "valid_loss")] == [0, 4, 6]
    assert lines(out)[-1].keys() >= {"grad_norm", "lr", "step_seconds", "tokens_per_second", "memory_gib"}
    assert ([line["lr"] for line in lines(out)[:2]], lines(out)[-1]["tokens"]) == (
        pytest.approx([0.005, 0.01]),
        6 * 12 * 8,
    )
    assert checkpoints(out) == ["step-00000004", "step-00000006"]
    results = json.loads((out / "results.json").read_text())
    assert results["mesh"] == {"dp": 1, "fsdp": 1, "cp": 1, "tp": 2, "pp": 2, "ep": 1}
    assert results["final_loss"] == lines(out)[-1]["loss"] < lines(out)[0]["loss"]


def test_the_resolved_spec_runs_as_it_is(straight, tmp_path):
    (tmp_path / "copy.toml").write_bytes((straight / "spec.toml").read_bytes())
    assert_same_run(run(tmp_path / "copy.toml", "run"), straight)


@pytest.mark.parametrize(("length", "layout"), [(3, "mesh.dp=4"), (37, "mesh.fsdp=4"), (200, "mesh.cp=2")])
def test_validation_counts_every_token_once_however_the_rows_divide(spec, tmp_path, length, layout):
    content = (tmp_path / "text.txt").read_text()[:length]
    (tmp_path / "valid.txt").write_text(content)
    out = run(spec, "run", f"data.valid={tmp_path}/valid.txt", "train.steps=1", layout)
    (model, params), ids = imported(out), torch.tensor(list(content.encode()))
    rows = zip(ids[:-1].split(8), ids[1:].split(8), strict=True)
    total = sum(model.apply(params, {"tokens": x[None], "targets": y[None]})[0] for x, y in rows)
    assert lines(out, "valid_loss")[-1]["valid_loss"] == pytest.approx(float(total) / (length - 1), abs=1e-5)


def test_a_run_starts_from_outside_weights_on_any_mesh(spec, tmp_path):
    theirs = random_transformers_model("gpt2")
    theirs.save_pretrained(tmp_path / "hf")
    ids = torch.arange(9) * 7
    (tmp_path / "ids.bin").write_bytes(ids.numpy().astype("<u2").tobytes())
    spec.write_text(
        'model.weights = "hf"\ndata = {train = "ids.bin", seq_len = 8}\ntrain = {steps = 1, compile = false}'
    )
    out = run(spec, "run", "mesh={tp=2,pp=2}", "model.tie=false", "train.device=cpu")
    expected = theirs(ids[None], labels=ids[None]).loss.item()
    assert lines(out)[0]["loss"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ft.UserError, match=r"model\.layers is 1.*bring their own"):
        run(spec, "other", "model.layers=1")


def test_a_run_starts_from_another_runs_weights(spec, straight):
    out = run(spec, "run", f"model.weights={straight}", "optimizer.lr=0", "train.steps=1")
    assert torch.equal(saved(out)["params.head"], saved(straight)["params.head"])


def test_many_skipped_steps_stop_the_run_with_its_last_good_weights(spec):
    with pytest.raises(RunError, match="3 steps in a row, first in the backward pass of head"):
        run(spec, "run", "optimizer.lr=1e30", "optimizer.clip=0", "train.max_skips=3")
    out = spec.parent / "run"
    assert [line["skipped"] for line in lines(out)] == [0, 1, 2, 3] and checkpoints(out) == ["step-00000004"]
    assert all(x.isfinite().all() for path, x in saved(out).items() if not path.startswith("metrics"))
