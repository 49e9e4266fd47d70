from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ftrain as ft
from ftrain.backends import backend_for, hardware
from ftrain.commands.inspect import inspect
from ftrain.commands.plan import rank_layouts
from ftrain.spec.estimating import sketch
from ftrain.spec.loading import load_spec, spec_from
from tests.support.accounts import LAYOUTS, SPEC, predicted_and_measured


def spec_with(folder, *overrides):
    (folder / "spec.toml").write_text(SPEC)
    return load_spec(folder / "spec.toml", overrides)


@pytest.mark.parametrize(
    "layout",
    [
        each if n in (1, 2, 3, 4, 5) else pytest.param(each, marks=pytest.mark.thorough)
        for n, each in enumerate(LAYOUTS)
    ],
)
def test_the_listed_collectives_are_those_that_a_step_issues(tmp_path, layout):
    (listed, _), (issued, _) = predicted_and_measured(tmp_path, layout)
    assert listed == issued


def test_a_collective_that_dtensor_inserts_is_listed_with_its_operator(tmp_path):
    (tmp_path / "softly.py").write_text(
        "import ftrain as ft\n"
        "def loss(p, batch): return ft.nn.linear(batch['tokens'].float(), p['w']).softmax(-1).square().sum(), 1\n"
        "model = ft.Model.from_loss({'w': ft.Param(mlp=8, embed=160)}, loss)\n"
    )
    (tmp_path / "spec.toml").write_text("model.name = 'softly:model'" + SPEC[SPEC.index("\ndata") :])
    found = inspect(load_spec(tmp_path / "spec.toml", ["mesh.tp=2"]))
    assert {"op": "swap", "axis": "tp", "cause": "torch's softmax"}.items() <= next(
        each for each in found["collectives"] if "softmax" in each["cause"]
    ).items()


@pytest.mark.parametrize(("remat", "length"), [("none", 64), ("full", 160), ("none", 300)])
def test_the_models_flops_are_torchs_count_with_causal_attention_halved(tmp_path, remat, length):
    architecture, optimizer, estimator = sketch(spec_with(tmp_path, f"train.remat={remat}", f"data.seq_len={length}"))
    model, tokens = architecture.model, torch.zeros(8, length, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        model.apply(ft.tree.map(torch.Tensor.requires_grad_, model.init()), {"tokens": tokens, "targets": tokens})[
            0
        ].backward()
    products, attention = counter.get_flop_counts()["Global"][torch.ops.aten.mm], 4 * 12 * 8 * length**2 * 128 / 2
    plan = architecture.plan(ft.Mesh(), backend_for("cpu"))
    assert estimator(plan, optimizer).flops == pytest.approx(products + attention)


def test_the_bubble_of_even_stages_is_the_textbooks(tmp_path):
    found = inspect(
        spec_with(tmp_path, "model.layers=64", "model.vocab=2", "mesh.pp=4", "train.batch=29", "train.microbatch=1")
    )
    assert found["bubble"] == pytest.approx(3 / (29 + 3), abs=0.02)


def test_a_plan_ranks_only_what_fits_and_its_overrides_give_that_layout(tmp_path):
    (figures := tmp_path / "small.toml").write_text("like = 'a100'\nmemory_gib = 0.013\nreserved_gib = 0")
    entries = rank_layouts(spec_with(tmp_path, "model.layers=2"), 2, str(figures))
    assert [each["step_seconds"] for each in entries] == sorted(each["step_seconds"] for each in entries)
    assert all(each["memory_gib"] <= 0.013 for each in entries) and {"dp": 2, "zero1": False} not in [
        {"dp": each["mesh"]["dp"], "zero1": each["zero1"]} for each in entries
    ]
    found = inspect(spec_with(tmp_path, "model.layers=2", *entries[0]["overrides"]), hardware=str(figures))
    assert (found["mesh"], found["microbatch"]) == (entries[0]["mesh"], entries[0]["microbatch"])
    figures.write_text("memory_gib = 0.001\nreserved_gib = 0")
    with pytest.raises(ft.UserError, match="No layout of 2 x small"):
        rank_layouts(spec_with(tmp_path), 2, str(figures))


@pytest.mark.parametrize(
    ("content", "message"), [("memory_gb = 1", "Did you mean 'memory_g"), ("tflops = 0", "above 0")]
)
def test_a_users_figures_are_checked(tmp_path, content, message):
    (tmp_path / "a.toml").write_text("\ufefftflops = 5\r\n")
    assert hardware.hardware_named(str(tmp_path / "a.toml")) == replace(hardware.KNOWN["h100"], name="a", tflops=5)
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(ft.UserError, match=message):
        hardware.hardware_named(str(tmp_path / "a.toml"))


def test_what_a_change_in_place_costs_under_tp_is_listed(tmp_path):
    (tmp_path / "changing.py").write_text(
        "import ftrain as ft\n"
        "def loss(p, batch): return ft.nn.linear(batch['tokens'].float(), p['w']).relu_().sum(), 1\n"
        "model = ft.Model.from_loss({'w': ft.Param(mlp=8, embed=8)}, loss)"
    )
    table = {"out": "run", "model": {"name": f"{tmp_path}/changing.py:model"}, "train": {"steps": 1}}
    found = inspect(spec_from(table, ["data.train=random", "data.seq_len=8", "mesh.tp=2"]))
    assert "a piece that tp cannot split" in {each["cause"] for each in found["collectives"]}
