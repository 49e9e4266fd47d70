import json
import math
import os
import shutil
from itertools import pairwise

import numpy as np
import pytest

import ftrain as ft
from ftrain.checkpoint import saving
from ftrain.checkpoint.storage import locate
from ftrain.core.errors import RunError
from ftrain.interop.exporting import export
from ftrain.spec.job import Job
from ftrain.trainer import lock
from tests.support.runs import assert_same_run, checkpoints, curve, invoke, lines, run


def test_resuming_inside_at_and_after_an_epochs_edge_equals_the_straight_run(spec, straight):
    for stop in (3, 4, 5):
        out = run(spec, "run", f"train.stop_at={stop}", f"log.every={stop}")
        assert lines(out)[-1]["step"] == stop
    assert_same_run(run(spec, "run"), straight)


@pytest.mark.parametrize("precision", ["bf16-pure", "fp16"])
def test_a_sharded_resume_with_dropout_and_rounding_is_exact(spec, precision):
    settings = (
        "mesh.fsdp=2",
        "model.dropout=0.1",
        f"train.precision={precision}",
        "data.valid=0.1",
        "eval.every=3",
    )
    run(spec, "run", *settings, "train.stop_at=3")
    found, expected = run(spec, "run", *settings), run(spec, "straight", *settings)
    assert_same_run(found, expected)
    assert lines(found, "valid_loss") == lines(expected, "valid_loss")


@pytest.mark.parametrize("meshes", [("fsdp=4", "tp=2,pp=2", "dp=3"), ("dp=4", "dp=2", "dp=3")])
def test_a_run_moves_between_meshes_in_warm_up_and_in_decay(spec, straight, meshes):
    for mesh, stop in zip(meshes, (1, 4, 6), strict=True):
        out = run(spec, "run", f"mesh={{{mesh}}}", f"train.stop_at={stop}")
    assert_same_run(out, straight, tolerance=2e-4)


def test_a_finished_run_is_left_alone_and_a_longer_one_carries_on(spec):
    before = lines(run(spec, "run"))
    assert lines(run(spec, "run")) == before
    longer = lines(run(spec, "run", "train.steps=8"))
    assert longer[:6] == before and [line["step"] for line in longer[6:]] == [7, 8]


@pytest.mark.parametrize(
    "change", ["model.width=8", "data.train=random", "data.seq_len=4", "seed=1", "optimizer.name=sgd"]
)
def test_another_run_in_the_same_folder_is_refused_by_its_key(spec, straight, change):
    out = shutil.copytree(str(straight), spec.parent / "run")
    with pytest.raises(ft.UserError, match=f"holds another run: {change.split('=')[0]} "):
        run(spec, "run", change)
    assert_same_run(out, straight)


def test_edited_text_is_another_dataset(spec, straight):
    shutil.copytree(str(straight), spec.parent / "run")
    (spec.parent / "text.txt").write_text((spec.parent / "text.txt").read_text()[::-1])
    with pytest.raises(ft.UserError, match=r"data\.train differs"):
        run(spec, "run")


def test_damaged_checkpoints_are_named_and_set_aside_for_the_one_before(spec, straight, capsys):
    out = run(spec, "run", "checkpoint.every=1", "checkpoint.keep=0", "train.stop_at=5")
    shards = [next((out / "checkpoints" / f"step-0000000{step}").glob("*.safetensors")) for step in (3, 4, 5)]
    content = shards[0].read_bytes()
    shards[0].write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.truncate(str(shards[1]), 100)
    shards[2].unlink()
    (out / "checkpoints" / "step-00000009").mkdir()
    assert_same_run(run(spec, "run", "checkpoint.keep=1"), straight)
    assert checkpoints(out) == sorted(["step-00000006", *(f"step-0000000{step}.damaged" for step in (3, 4, 5, 9))])
    assert "step-00000004 is damaged" in capsys.readouterr().out


def test_all_ranks_pass_over_a_shard_that_only_one_reads(spec):
    settings = "mesh.fsdp=2", "checkpoint.every=2"
    out = run(spec, "run", *settings, "train.stop_at=4")
    next((out / "checkpoints" / "step-00000004").glob("shard-00001*")).unlink()
    assert_same_run(run(spec, "run", *settings), run(spec, "straight", *settings))


@pytest.mark.parametrize(("resume", "moved"), [("never", [2, 4, 6]), ("2", [4, 6])])
def test_going_back_destroys_no_later_checkpoint(spec, straight, resume, moved):
    run(spec, "run", "checkpoint.every=2")
    out = run(spec, "run", f"checkpoint.resume={resume}", "checkpoint.keep=1", "train.stop_at=3")
    assert checkpoints(out) == ["step-00000003"] and curve(out) == curve(straight)[:3]
    assert checkpoints(out / "superseded-1") == [f"step-{step:08}" for step in moved]
    assert_same_run(out / "superseded-1", straight)


def test_retention_keeps_the_newest_good_one_through_scrambled_times_and_a_failed_save(spec, straight, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    out = run(spec, "run", "checkpoint.every=1", "train.stop_at=3")
    for age, name in enumerate(checkpoints(out)):
        os.utime(str(out / "checkpoints" / name), (0, 1e9 - age))
    with monkeypatch.context() as disk, pytest.raises(RunError, match="No space left"):
        disk.setattr(saving, "_write_file", full)
        run(spec, "run", "checkpoint.every=1", "checkpoint.keep=1")
    assert checkpoints(out) == ["step-00000001", "step-00000002", "step-00000003"]
    assert_same_run(run(spec, "run", "checkpoint.keep=1"), straight)
    assert checkpoints(out) == ["step-00000006"]


def test_two_runs_cannot_write_one_folder(spec):
    with lock.hold(locate(spec.parent / "run")), pytest.raises(ft.UserError, match="Another run is writing"):
        run(spec, "run")


@pytest.mark.parametrize(("budget", "batches"), [("train.tokens=1152", (12, 6, 12)), ("train.epochs=3", (12, 24, 4))])
def test_budget_and_rate_go_by_the_rows_consumed_when_the_batch_changes(spec, budget, batches):
    """Both budgets are 144 rows, or 12 steps of the first batch."""
    for batch, stop in zip(batches, (3, 5, 99), strict=True):
        found = lines(run(spec, "run", budget, f"train.batch={batch}", f"train.stop_at={stop}"))
    assert (found[-1]["tokens"], found[-1]["epoch"]) == (1152, 3)
    for before, line in pairwise(found[1:]):
        progress = (before["tokens"] / 96 - 2) / 10
        assert line["lr"] == pytest.approx(0.005 * (1 + math.cos(math.pi * progress)), abs=1e-8)


@pytest.mark.parametrize("resume", ["never", "2"])
def test_the_same_command_carries_on_after_it_has_gone_back(spec, straight, resume):
    out = run(spec, "run", "checkpoint.every=2")
    with pytest.raises(ZeroDivisionError):
        run(spec, "run", f"checkpoint.resume={resume}", "hooks.step=tests.support.runs:fail_at_three")
    before = lines(out)
    assert lines(run(spec, "run", f"checkpoint.resume={resume}"))[:3] == before and len(before) == 3
    assert_same_run(out, straight)
    assert not (out / "superseded-2").exists()


def test_a_full_fine_tune_knows_its_starting_weights_by_their_values(spec, straight):
    export(str(straight), base := spec.parent / "base")
    whole, _ = (run(spec, out, f"model.weights={base}", f"train.stop_at={n}") for out, n in (("whole", 6), ("run", 2)))
    base.rename(moved := spec.parent / "moved")
    export(str(whole), base)
    with pytest.raises(ft.UserError, match="other weights now lie"):
        run(spec, "run", f"model.weights={base}")
    assert_same_run(run(spec, "run", f"model.weights={moved}"), whole)


@pytest.mark.parametrize("length", [0, 385], ids=["truncated", "rewritten"])
def test_a_token_file_that_changes_under_a_run_stops_it_saved(spec, monkeypatch, length):
    file, batch = spec.parent / "ids.bin", Job.train_batch
    (np.arange(385, dtype="<u2") % 200).tofile(file)
    os.utime(file, (0, 0))

    def changing(job, step):
        if step == 3:
            np.ones(length, "<u2").tofile(file)
        return batch(job, step)

    monkeypatch.setattr(Job, "train_batch", changing)
    with pytest.raises(RunError, match=r"ids\.bin has been changed"):
        run(spec, "run", f"data.train={file}")
    assert checkpoints(spec.parent / "run") == ["step-00000003"]


def test_a_finished_run_names_the_setting_that_would_change_nothing(spec, straight):
    shutil.copytree(str(straight), spec.parent / "run")
    with pytest.raises(ft.UserError, match=r"optimizer\.lr from 0\.01 to 0\.5 would do nothing"):
        run(spec, "run", "optimizer.lr=0.5")


def test_eval_scores_no_share_that_was_trained_on(spec, straight):
    out, copy = run(spec, "run", "data.valid=0.2"), shutil.copy(spec.parent / "text.txt", spec.parent / "copy.txt")
    for arguments in (
        (out, "data.valid=0.5"),
        (out, "data.valid=0.5", f"data.train={copy}"),
        (straight, "data.valid=0.1"),
    ):
        with pytest.raises(ft.UserError, match="would score what was trained on"):
            invoke("eval", *arguments)
    assert json.loads(invoke("eval", out, "data.valid=0.1", "--json"))["targets"] == 37
