"""The few questions that need torch.compile."""

import os
import subprocess
import sys

import pytest
import torch._inductor.config

import ftrain as ft
from tests.support.layouts import draw
from tests.support.parity import Case, assert_parity, train_with_cache
from tests.support.ranks import on_ranks


def test_inductor_equals_eager_with_a_cold_cache_and_a_warm_one(tmp_path):
    # The two tp ranks have different shapes and offsets, the rate moves, and dropout is recomputed.
    options = {"compile": True, "remat": "full", "microbatch": 4}
    case = Case(settings={"tie": True, "dropout": 0.5}, mesh={"tp": 2}, options=options, optimizer="adamw", clip=0.1)
    for _ in ("cold", "warm"):
        assert_parity(case, results=on_ranks(2, train_with_cache, case, str(tmp_path)))
        assert any(tmp_path.iterdir())


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(1000, 1005))
def test_random_compiled_layout_equals_one_process(seed):
    assert_parity(draw(seed, ranks=(2, 4), compile=True))


def graphs_compiled_by_step(layers):
    compiled, counts = [], []

    def backend(graph, inputs):
        compiled.append(graph)
        return graph.forward

    case = Case(settings={"layers": layers, "dropout": 0.1}, optimizer="adamw", clip=1.0)
    init, step = ft.compile(case.model(), case.transform(), compile=backend, microbatch=4, device="cpu")
    state = init()
    for number in range(3):
        state = step(state, case.batch(number))
        counts.append(len(compiled))
    return counts


def test_depth_adds_no_graph_and_only_the_first_step_compiles():
    shallow, deep = graphs_compiled_by_step(2), graphs_compiled_by_step(12)
    assert shallow == deep == [shallow[0]] * 3 and shallow[0] >= 5


def test_without_a_cpp_compiler_a_cpu_run_says_so_and_is_eager(monkeypatch, caplog):
    monkeypatch.setattr(torch._inductor.config.cpp, "cxx", ("/no/such/compiler",))
    assert_parity(Case(options={"compile": True}))
    assert "No C++ compiler" in caplog.text


def test_a_cpu_run_hears_nothing_of_a_cuda_toolkit_without_a_gpu(tmp_path):
    script = "import ftrain as ft; ft.compile(ft.models.mlp(inputs=3)); import torch.utils.cpp_extension"
    environment = os.environ | {"CUDA_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
