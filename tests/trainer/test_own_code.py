"""A user's model, optimizer and hooks, named in a spec."""

import json
import shutil
import sys

import pytest
from safetensors.torch import load_file

import ftrain as ft
from tests.support.runs import ROOT, SPEC, curve, invoke, lines, run, saved

CODE = """
from pathlib import Path
import ftrain as ft

def bigram(vocab, width=8, gain=1.0):
    def embed(p, x, batch, key):
        return gain * ft.nn.embedding(batch["tokens"], p)

    params = {"embed": ft.Param(vocab=vocab, embed=width), "head": ft.Param(vocab=vocab, embed=width)}
    loss = ft.Piece(lambda p, x, batch, key: ft.nn.cross_entropy(x, p, batch["targets"]), "head")
    return ft.Model(params, [ft.Piece(embed, "embed"), loss])

def size(state, facts):
    return {"size": ft.whole(state.params["head"]).norm()}

def note(state, facts):
    Path(__file__).with_name("noted").write_text(str((Path(facts["path"]) / "manifest.json").exists()))
"""
HOOKS = '[hooks]\nstep = "mine:size"\neval = "mine:size"\ncheckpoint = "mine:note"'


@pytest.fixture
def own(spec, monkeypatch):
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    (spec.parent / "mine.py").write_text(CODE)
    spec.write_text('model = {name = "mine:bigram", gain = 30}\n' + SPEC[SPEC.index("[data]") :] + HOOKS)
    return spec


def test_they_work_with_every_command(own, tmp_path):
    settings = [f"optimizer.name={ROOT}/examples/lion.py:lion", "optimizer.betas=[0.5,0.9]", "data.valid=0.2"]
    run(own, "run", *settings, "train.stop_at=3")
    out = run(own, "run", *settings)
    size = float(saved(out)["params.head"].norm())
    assert (lines(out)[-1]["size"], lines(out, "valid_size")[-1]["valid_size"]) == pytest.approx((size, size))
    assert (tmp_path / "noted").read_text() == "True" and "opt.lion.mean.head" in saved(out)
    assert json.loads(invoke("eval", out, "--json"))["loss"] == pytest.approx(
        lines(out, "valid_loss")[-1]["valid_loss"]
    )
    assert set(invoke("generate", out, "--prompt", "a", "--max-tokens", 5)) <= set("abcdefgh \n")
    invoke("export", out, tmp_path / "plain")
    assert load_file(tmp_path / "plain/model.safetensors")["head"].double().equal(saved(out)["params.head"])
    assert json.loads(invoke("inspect-sharding", own, *settings, "--devices", 4, "--json"))["parameters"] == 2 * 259 * 8
    assert "train.microbatch=" in invoke("plan", own, *settings, "--devices", 2)
    assert "Verified" in invoke("verify", own, *settings)
    assert "Example 1" in invoke("prepare", own, "--show", 1)
    assert curve(run(out / "spec.toml", str(tmp_path / "again"))) == curve(out)


def test_a_strangers_checkpoint_cannot_choose_code_to_run(own, tmp_path, monkeypatch):
    out = run(own, "run")
    monkeypatch.setenv("FTRAIN_CACHE", str(tmp_path / "another user"))
    with pytest.raises(ft.UserError, match="no spec of yours"):
        invoke("generate", out, "--prompt", "a")
    shutil.move(tmp_path / "mine.py", tmp_path / "moved.py")
    assert invoke("generate", out, "--prompt", "a", "--max-tokens", 3, "--model", f"{tmp_path}/moved.py:bigram")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers=2", "model.layers is no setting of mine:bigram"),
        ("model.name={}/mine.py:bigrma", "Did you mean 'bigram'"),
        ("model.name=nowhere:model", "Cannot import"),
        ("hooks.step=size", "name a function"),
        ("optimizer.name={}/mine.py:size", "optimizer.lr is no setting"),
    ],
)
def test_a_wrong_name_or_setting_is_refused(own, override, message):
    with pytest.raises(ft.UserError, match=message):
        run(own, "run", override.format(own.parent))


def test_a_specs_own_step_and_batches_give_the_commands_run(spec, straight):
    recipe = ft.from_spec(spec)
    state, losses = recipe.init(), []
    for batch in recipe.batches():
        state = recipe.step(state, batch)
        losses.append(float(state.metrics["loss"]))
    assert losses == [line["loss"] for line in lines(straight)]
