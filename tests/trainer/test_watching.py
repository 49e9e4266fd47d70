"""A run's memory check, metrics, trackers and profile."""

import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ftrain as ft
from ftrain.backends.cpu import host
from ftrain.trainer.report import meter
from tests.support.runs import assert_same_run, invoke, lines, run


def test_a_run_that_cannot_fit_stops_before_it_writes_and_says_what_would(spec, monkeypatch):
    monkeypatch.setattr(host, "host_memory", lambda: 0.42 * 2**30)
    settings = ["data.train=random", "data.seq_len=1024", "train.batch=64", "train.steps=1"]
    with pytest.raises(ft.UserError, match=r"(?s)needs 0\.\d GiB.*would fit:\n  train\.microbatch=1 .*mesh\.fsdp=\d"):
        run(spec, "run", *settings)
    assert not (spec.parent / "run").exists()


def test_metrics_that_are_read_a_step_late_are_the_same_metrics(spec, straight, monkeypatch):
    monkeypatch.setattr(meter, "lag_for", lambda plan: 1)
    assert_same_run(run(spec, "run", "checkpoint.every=4"), straight)


def test_a_line_has_rates_that_agree_and_the_run_ends_in_a_curve(spec, capsys):
    last = lines(out := run(spec, "run", "log.peak_tflops=2"))[-1]
    assert last["mfu"] == pytest.approx(last["tflops_per_device"] / 2) and last["epoch"] == 1.5
    assert last["tokens_per_second_per_device"] == pytest.approx(96 / last["step_seconds"])
    assert 0 <= last["data_wait_seconds"] < last["step_seconds"] and last["reserved_gib"] >= last["memory_gib"] > 0
    assert json.loads((out / "results.json").read_text())["mean_mfu"] > 0
    assert capsys.readouterr().out.count("*") == 6


def test_tensorboard_has_each_step_once_also_after_going_back(spec):
    run(spec, "run", "log.tensorboard=true", "checkpoint.every=2", "train.stop_at=4")
    out = run(spec, "run", "log.tensorboard=true", "checkpoint.resume=2", "optimizer.lr=0.1")
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(line["step"], line["loss"]) for line in lines(out)]


def test_wandb_gets_the_run_offline_under_one_id(spec, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    run(spec, "run", "log.wandb=mine", "train.stop_at=3")
    out = run(spec, "run", "log.wandb=mine")
    files = list((out / "wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(out / 'wandb_id.txt').read_text()}.wandb"}
    assert any(repr(lines(out)[-1]["loss"]).encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_is_named(spec, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ft.UserError, match=rf"pip install 'ftrain\[{name}\]'"):
        run(spec, "run", "log.tensorboard=true" if name == "tensorboard" else "log.wandb=mine")


def test_the_chosen_rank_profiles_its_window_with_named_ranges(spec):
    out = run(spec, "run", "mesh.fsdp=2", "profile={ranks=[1],active=2,shapes=true,flops=true,top=200}")
    assert sorted(file.name for file in (out / "profile").iterdir()) == ["rank-1-step-5.json", "rank-1-step-5.txt"]
    names = [event["name"] for event in json.loads((out / "profile/rank-1-step-5.json").read_text())["traceEvents"]]
    assert [names.count(name) for name in ("forward blocks.1", "backward embed", "update")] == [2, 2, 2]
    assert "aten::mm [[" in (out / "profile/rank-1-step-5.txt").read_text()
    with pytest.raises(ft.UserError, match="needs a CUDA device"):
        run(spec, "other", "profile.nsight=[2,3]")


def test_compile_only_writes_nothing_and_an_automatic_mesh_is_resolved(spec):
    assert "Compiled in" in invoke(
        "run", spec, f"out={spec.parent}/run", "train.compile=eager", "model.layers=1", "--compile-only"
    )
    assert not (spec.parent / "run").exists()
    invoke("run", spec, f"out={spec.parent}/run", "mesh=auto", "train.remat=full", "train.steps=1")
    assert (
        "microbatch = 12" in (resolved := (spec.parent / "run/spec.toml").read_text()) and 'remat = "full"' in resolved
    )
