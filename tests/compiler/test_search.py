"""The planner, against a search that leaves nothing out."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import ftrain as ft
from ftrain.backends.cuda import Cuda
from ftrain.backends.hardware import KNOWN
from ftrain.commands.inspect import inspect
from ftrain.costs.estimate import pretend_ranks
from ftrain.costs.search import Choice, Search, Space
from ftrain.spec.estimating import backend_of, layouts_for, sketch
from ftrain.spec.loading import load_spec, spec_from
from tests.support.runs import ROOT, write_spec

THOROUGH = pytest.mark.thorough


@pytest.mark.parametrize(
    ("devices", "keys", "figures"),
    [
        (2, "train.batch=2 model.layers=1", {}),
        pytest.param(4, "", {}, marks=THOROUGH),
        pytest.param(4, "", {"memory_gib": 3.75}, marks=THOROUGH),
        pytest.param(4, "model.vocab=128000 data.seq_len=256", {"node": 1, "network_gbps": 2}, marks=THOROUGH),
        pytest.param(4, "model.experts=8 data.seq_len=512", {"node": 2, "network_gbps": 5}, marks=THOROUGH),
    ],
)
def test_the_first_choice_is_the_best_of_all(devices, keys, figures):
    table = {"out": "run", "model": {"name": "llama", "width": 1024, "heads": 8}, "train": {"steps": 1, "batch": 8}}
    architecture, optimizer, estimator = sketch(
        spec_from(table, ["data.train=random", "data.seq_len=2048", *keys.split()])
    )
    hardware, remats = replace(KNOWN["h100"], **figures), ["none", "selective", "full"][: 3 if devices > 2 else 1]

    def make_plan(choice):
        return architecture.plan(choice.mesh, backend_of(hardware), choice)

    search, every = Search(make_plan, optimizer, estimator, hardware, Space(devices, remats=remats)), []
    with pretend_ranks(devices):
        best = search.ranked()[0]
        for sizes in product((1, 2, 4), repeat=6):
            mesh = ft.Mesh(**dict(zip(("pp", "dp", "fsdp", "cp", "tp", "ep"), sizes, strict=True)))
            for settings in product((False, True), (1, 2, 4, 8), remats, ("1f1b", "zero-bubble")):
                with suppress(ft.UserError):
                    is_possible = mesh.size == devices and mesh.tp <= hardware.node
                    every += [search.fitting(Choice(mesh, *settings))] if is_possible else []
    assert best.seconds == pytest.approx(min(each.seconds for each in every if each), rel=1e-9)


@THOROUGH
def test_zero_bubble_idles_a_third_as_much_as_1f1b_in_its_memory():
    keys = ["mesh.pp=4", "train.batch=8"]
    plain, zero = (
        inspect(load_spec(ROOT / "specs/llama_7b.toml", [*keys, f"pipeline.schedule={each}"]), 4, "h100")
        for each in ("1f1b", "zero-bubble")
    )
    assert zero["bubble"] <= plain["bubble"] / 3 and zero["memory_gib"] <= 1.1 * plain["memory_gib"]


@pytest.mark.parametrize(
    ("name", "processors", "known"),
    [
        ("NVIDIA A100-SXM4-80GB", 108, "a100"),
        ("NVIDIA H100 80GB HBM3", 132, "h100"),
        ("NVIDIA H200", 132, "h200"),
        ("NVIDIA B200", 148, "b200"),
        ("Tesla T4", 40, "t4"),
        ("NVIDIA L4", 58, "l4"),
        ("NVIDIA L40S", 142, "l40s"),
        ("NVIDIA L40", 142, None),
        ("NVIDIA GeForce RTX 3090", 82, "rtx3090"),
        ("NVIDIA GeForce RTX 4090", 128, "rtx4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 76, None),
        ("NVIDIA GeForce RTX 5090", 170, "rtx5090"),
        ("NVIDIA RTX A1000 Laptop GPU", 16, None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 42, None),
        ("NVIDIA A100-SXM4-80GB", 42, None),
        ("GRID A100D-20C", 108, None),
        ("NVIDIA H100 NVL", 132, None),
    ],
)
def test_only_a_whole_known_card_has_known_speeds(monkeypatch, name, processors, known):
    card = SimpleNamespace(name=name, multi_processor_count=processors)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    assert Cuda().known_hardware() == KNOWN.get(known)


def test_a_layout_suits_every_batch_of_a_ramp(tmp_path):
    spec = load_spec(write_spec(tmp_path), ["train.batch=[[0,3],[2,12]]", "model.layers=1"])
    assert {each.choice.mesh.data_ranks for each in layouts_for(spec, 2, "h100")} == {1}
