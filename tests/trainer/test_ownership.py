"""A run deletes or overwrites only what it wrote and can spare."""

import errno
import fcntl
import json
import resource
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch

import ftrain as ft
from ftrain.checkpoint.storage import locate
from ftrain.core.errors import RunError
from ftrain.data.cache import cached
from ftrain.files import locks
from ftrain.interop.exporting import export
from ftrain.spec.job import Job
from ftrain.trainer import lock
from tests.support.runs import DIVERGING, assert_same_run, checkpoints, contents, invoke, lines, run, saved

EACH_STEP = "checkpoint.every=1"


def test_a_divergence_displaces_no_checkpoint_however_often_it_is_run_again(spec):
    before = contents(run(spec, "run", "train.steps=30", "checkpoint.every=2", "train.stop_at=6") / "checkpoints")
    for _ in range(4):
        with pytest.raises(RunError, match="not finite"):
            run(spec, "run", "train.steps=30", *DIVERGING)
    assert contents(out := spec.parent / "run/checkpoints").items() > before.items() and len([*out.iterdir()]) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("samples.jsonl", '{"text": "mine"}\n'),
        ("metrics.jsonl", '{"step": 1, "loss": 2}\n'),
        ("results.json", "[1]"),
        ("spec.toml", "seed = 1"),
    ],
)
def test_someone_elses_file_in_out_is_left_alone(spec, name, content):
    (out := spec.parent / "run").mkdir()
    (out / name).write_text(content)
    with pytest.raises(ft.UserError, match=f"{name} was not written by a run"):
        run(spec, "run")
    assert contents(out) == {name: content.encode()}


def test_save_leaves_a_foreign_manifest_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(ft.UserError, match="no checkpoint's"):
        ft.save(ft.State({"w": torch.ones(2)}, {}, 1, {}, 0), tmp_path)
    assert contents(tmp_path) == {"manifest.json": b'{"name": "my app"}'}


@pytest.mark.parametrize("states_out", [False, True], ids=["today's", "as the first release wrote it"])
@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_run_goes_on_where_it_lies_with_the_data_inside_it(spec, straight, relocate, states_out):
    (old := spec.parent / "a").mkdir()
    shutil.move(spec.parent / "text.txt", old)
    run(spec, "a", f"data.train={old}/text.txt", EACH_STEP, "train.stop_at=3")
    if states_out:
        table = tomllib.loads((old / "spec.toml").read_text())
        table["out"], table["data"]["train"] = str(old), f"{old}/text.txt"
        (old / "spec.toml").write_text(tomli_w.dumps(table))
    before, new = contents(old), Path(relocate(old, spec.parent / "b"))
    invoke("run", new / "spec.toml", "train.stop_at=6")
    assert_same_run(new, straight)
    assert contents(old) == (before if relocate is shutil.copytree else {})


def test_an_out_that_was_edited_into_a_runs_spec_holds(spec):
    file = run(spec, "a") / "spec.toml"
    file.write_text(f'out = "{spec.parent}/fork"\n{file.read_text()}')
    invoke("run", file)
    assert len(lines(spec.parent / "fork")) == 6


def test_retention_spares_what_a_link_leads_to(spec):
    other = Path(run(spec, "other", "train.stop_at=2"))
    before, link = contents(other), spec.parent / "run/checkpoints/step-00000002"
    link.parent.mkdir(parents=True)
    link.symlink_to(other / "checkpoints/step-00000002")
    assert checkpoints(run(spec, "run", EACH_STEP, "checkpoint.keep=1")) == ["step-00000002", "step-00000006"]
    (spec.parent / "linked").mkdir()
    (spec.parent / "linked/checkpoints").symlink_to(other / "checkpoints")
    with pytest.raises(ft.UserError, match="is a link into the run"):
        run(spec, "linked")
    assert contents(other) == before


def test_a_history_that_was_kept_whole_stays_when_the_override_is_forgotten(spec):
    run(spec, "run", EACH_STEP, "checkpoint.keep=0", "train.stop_at=2")
    assert [int(name[5:]) for name in checkpoints(run(spec, "run", EACH_STEP))] == [1, 2, 4, 5, 6]


def test_a_run_whose_folder_was_moved_writes_nothing_into_the_next_one_there(spec, monkeypatch):
    out, batch, before = spec.parent / "run", Job.train_batch, {}

    def moving(job, step):
        if step == 3 and not before:
            out.rename(spec.parent / "moved")
            before["is under way"] = True
            before["contents"] = contents(run(spec, "run", "seed=1", "train.stop_at=1"))
        return batch(job, step)

    monkeypatch.setattr(Job, "train_batch", moving)
    with pytest.raises(RunError, match="has been moved"):
        run(spec, "run")
    assert contents(out) == before["contents"]


def test_without_flock_a_live_holder_is_respected_and_a_killed_one_is_not(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def make(folder):
        (folder / "file").touch()

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    (tmp_path / ".lease").write_text("another-host 1234")
    with lock.hold(locate(tmp_path)), pytest.raises(ft.UserError, match="Another run"), lock.hold(locate(tmp_path)):
        pass
    shutil.rmtree(folder := cached(tmp_path, make))
    folder.with_suffix(".lease").write_text("another-host 1234")
    assert (cached(tmp_path, make) / "file").exists()


@pytest.mark.parametrize(("hook", "ranks"), [("step", 1), ("eval", 1), ("step", 2)])
def test_a_hook_that_raises_ends_the_run_saved(spec, hook, ranks):
    settings = f"mesh.dp={ranks}", "data.valid=random", "eval.every=3"
    with pytest.raises((ZeroDivisionError, AssertionError), match="in the hook"):
        run(spec, "run", *settings, f"hooks.{hook}=tests.support.runs:fail_at_three")
    assert checkpoints(spec.parent / "run") == ["step-00000003"]
    assert_same_run(run(spec, "run", *settings), run(spec, "straight", *settings))


def test_with_every_checkpoint_damaged_a_run_refuses_to_start_again(spec):
    out = Path(run(spec, "run", EACH_STEP, "train.stop_at=2"))
    for shard in out.rglob("*.safetensors"):
        shard.write_bytes(b"")
    before = contents(out)
    with pytest.raises(ft.UserError, match="Every checkpoint"):
        run(spec, "run")
    assert contents(out) == before


def test_stray_lines_in_the_metrics_stay_and_change_nothing(spec, straight):
    metrics, strays = run(spec, "run", "train.stop_at=3") / "metrics.jsonl", b'3\n# note\n{"step": "x", "loss": 1}\n'
    metrics.write_bytes(metrics.read_bytes() + strays + b'{"step": 4, "lo')
    out = run(spec, "run")
    assert strays + b'{"step": 4, "loss"' in metrics.read_bytes()
    assert json.loads((out / "results.json").read_text())["final_loss"] == lines(straight)[-1]["loss"]
    torch.testing.assert_close(saved(out), saved(straight), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_an_export_onto_a_full_disk_names_the_cause_and_leaves_nothing(spec, format):
    out = run(spec, "run", "lora={rank=64}", "train.steps=1")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        with pytest.raises(RunError, match=r"Could not export .* File too large"):
            export(str(out), spec.parent / "exports/model", format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not [*(spec.parent / "exports").iterdir()]
