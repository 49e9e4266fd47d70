"""The passes over memory that the CUDA backend's graphs do without, read off the graphs and a step's operators."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ftrain as ft
from ftrain.commands.inspect import inspect
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import TraceContext
from ftrain.compiler.pieces import trace_pieces
from ftrain.core.nodes import name_of, value
from ftrain.plan.plan import make_plan
from ftrain.spec.loading import load_spec
from tests.support.gpu import GpuOnCpu
from tests.support.parity import Case, assert_close_updates
from tests.support.runs import ROOT


def block_of(model, names=("tokens", "targets"), microbatches=1, **settings):
    batch = dict.fromkeys(names, Value((2, 64), (2, 64), torch.int64))
    return trace_pieces(
        make_plan(model, backend=GpuOnCpu(**settings)), TraceContext(), batch, microbatches, train=True
    )[1]


def calls(graph):
    return Counter(name_of(node) for node in graph.nodes.nodes)


@pytest.mark.parametrize(("family", "product"), [("llama", "mm"), ("gpt2", "addmm")])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_block_is_four_products_and_its_gradients_come_in_fp32(family, product, microbatches):
    block = block_of(ft.models.preset(family, layers=1), microbatches=microbatches)
    assert (
        calls(block.forward)[product] == calls(block.backward)["mm"] == calls(block.backward)["add_wide_product_"] == 4
    )


def test_loras_two_paths_are_one_operator_and_its_first_factors_share_a_product():
    block = block_of(ft.models.lora(ft.models.llama(layers=1), targets=["all"]))
    assert (calls(block.forward)["summed_products"], calls(block.forward)["mm"]) == (7, 4)
    saved = [value(node) for node in block.backward.nodes.nodes if node.name.startswith("saved")]
    # The gate, the value that it gates, and their product.
    assert sum(704 in x.shape for x in saved) == 3


@pytest.mark.parametrize(("has_triton", "kernel"), [(True, "block_attention"), (False, "edged_attention")])
def test_packed_rows_attend_once_and_with_no_mask(has_triton, kernel):
    block = block_of(ft.models.llama(layers=1), ("tokens", "targets", "documents"), has_triton=has_triton)
    for graph, direction in ((block.forward, "forward"), (block.backward, "backward")):
        assert [name for name in calls(graph).elements() if "attention" in name] == [f"{kernel}_{direction}"]
        assert not any(getattr(value(node), "shape", ())[-2:] == (64, 64) for node in graph.nodes.nodes)


def test_biases_summed_row_by_row_follow_one_process(monkeypatch):
    monkeypatch.setattr("ftrain.backends.cuda.sums._MANY", 1)
    assert calls(block_of(ft.models.gpt2(layers=1)).backward)["sum"] > 14
    assert_close_updates(Case("gpt2", options={"device": GpuOnCpu(has_triton=False), "precision": "fp16"}))


def casts_in_a_warm_step(case, **options):
    """The shapes and dtypes that are cast to."""
    found = Counter()

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made = args[0] if "foreach_copy" in func.name() else [result] if "to_copy" in func.name() else []
            found.update((func.name().startswith("aten::_foreach"), tuple(x.shape), x.dtype) for x in made)
            return result

    init, step = replace(case, options={"device": GpuOnCpu(has_triton=False), "donate": True} | options).compile()
    state = step(init(), case.batch(0))
    with Casts():
        step(state, case.batch(1))
    return found


def test_fp8_quantizes_each_weight_once_a_step():
    casts = casts_in_a_warm_step(Case(settings={"ffn": 48}, length=8), precision="fp8", microbatch=2)
    assert casts[False, (96, 32), torch.float8_e4m3fn] == 2
    assert casts[False, (16, 48), torch.float8_e4m3fn] == 2 * 4


def test_a_warm_step_casts_no_weight_before_its_update():
    casts = casts_in_a_warm_step(Case(), precision="bf16")
    assert casts[False, (101, 32), torch.bfloat16] == 2
    assert not any(is_foreach and dtype == torch.bfloat16 for is_foreach, _, dtype in casts)


@pytest.mark.parametrize(
    ("overrides", "gib"),
    [
        ("lora.rank=16 lora.targets=['all'] train.remat=full data.seq_len=1024", 16),
        ("train.precision=bf16-pure train.remat=selective", 76),
    ],
)
def test_the_7b_model_fits_one_card(overrides, gib):
    assert inspect(load_spec(ROOT / "specs/llama_7b.toml", overrides.split()), 1, "h100")["memory_gib"] < gib


@pytest.mark.thorough
@pytest.mark.skipif(not find_spec("triton") or not torch.version.cuda, reason="needs torch's CUDA build")
def test_gpt2_compiles_for_an_h100_into_few_launches_that_move_less_than_the_peers():
    command, environment = [sys.executable, "-m", "benchmarks.kernels", "gpt2"], os.environ | {"TRITON_INTERPRET": "0"}
    table = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True).stdout
    (launches, moved), (_, peers) = re.findall(r"\| (\d+) \| ([\d.]+) \|", table)
    assert int(launches) <= 700 and float(moved) < float(peers)
