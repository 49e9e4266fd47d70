"""Every layout by the CUDA backend's own route, on CPU tensors, against plain autograd in fp32."""

from dataclasses import replace

import pytest
import torch

import ftrain as ft
from tests.support.gpu import INTERPRETS, GpuOnCpu
from tests.support.layouts import LAYOUTS, draw
from tests.support.parity import Case, assert_close_updates, assert_parity
from tests.support.user_models import StackedCase

THOROUGH = pytest.mark.thorough


def on_gpu_route(case, precision="bf16", interprets=False, **options):
    return replace(
        case, options=case.options | {"device": GpuOnCpu(has_triton=interprets), "precision": precision} | options
    )


@pytest.mark.parametrize(
    "layout", [name if len(mesh) < 2 else pytest.param(name, marks=THOROUGH) for name, (mesh, _) in LAYOUTS.items()]
)
def test_layout_in_bf16_follows_one_process(layout):
    mesh, options = LAYOUTS[layout]
    family = ["llama", "gpt2"][list(LAYOUTS).index(layout) % 2]
    case = Case(family, mesh=mesh, options=options, documents=True, rows=4, steps=2)
    assert_close_updates(on_gpu_route(case, interprets=INTERPRETS, donate=True))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=THOROUGH) for n in range(2, 60))])
def test_random_layout_in_fp32_equals_one_process(seed):
    assert_parity(on_gpu_route(draw(seed, ranks=(2, 4) if seed < 2 else (2, 3, 4, 6, 8)), "fp32"))


@pytest.mark.parametrize(
    "case",
    [
        Case(settings={"window": 5, "qkv_bias": True}, mesh={"cp": 2}, documents=True),
        Case(settings={"window": 5}, mesh={"cp": 2}, options={"remat": "full"}),
        Case(settings={"tie": True, "vocab": 300}, mesh={"tp": 2}, options={"remat": "selective"}),
        Case("bert", mesh={"cp": 2}, documents=True),
        Case("gpt2", mesh={"fsdp": 2}, trainable=("*bias", "*.q")),
        Case(lora={"targets": ["all"]}, documents=True, options={"microbatch": 4}),
        Case("gpt2", lora={"targets": ["q+k+v", "up"], "dropout": 0.2}, mesh={"fsdp": 2, "tp": 2}),
    ],
    ids=["window x cp", "window", "tied x tp", "both ways x cp", "some frozen", "lora", "lora x tp"],
)
def test_masks_heads_and_adapters_in_fp16_follow_one_process(case):
    assert_close_updates(on_gpu_route(replace(case, steps=2), "fp16"))


@pytest.mark.parametrize("mesh", [{}, {"tp": 2}])
def test_fp8_follows_one_process(mesh):
    case = Case(settings={"ffn": 64, "kv_heads": 4}, mesh=mesh, options={"microbatch": 4}, steps=2)
    assert_close_updates(on_gpu_route(case, "fp8"))


def test_inductor_compiles_the_route():
    case = Case(settings={"layers": 1}, documents=True, options={"microbatch": 4})
    assert_close_updates(on_gpu_route(case, interprets=INTERPRETS, compile=True, cuda_graphs=False, donate=True))


@pytest.mark.parametrize("twist", ["", "in place", "view", "input changed", "weight used twice"])
def test_a_users_projections_are_stacked_only_where_that_changes_nothing(twist):
    assert_close_updates(on_gpu_route(StackedCase(twist=twist), "fp16"))


def test_a_document_whose_number_comes_back_is_still_one_document():
    class Recurring(Case):
        def batch(self, step):
            return super().batch(step) | {"documents": torch.arange(16).expand(8, -1) // 4 % (4 if step == 1 else 2)}

    assert_close_updates(on_gpu_route(Recurring(), "fp16"))


@pytest.mark.parametrize("way", ["in place", "through data", "a kept tensor", "another state"])
def test_weights_changed_between_steps_reach_the_next(way):
    def run(donate):
        init, step = (case := on_gpu_route(Case(), donate=donate)).compile()
        kept = (state := init()).params["head"]
        state = step(state, case.batch(0))
        if way == "another state":
            state = replace(state, params=state.params | {"head": state.params["head"] * 8})
        elif way == "through data":
            state.params["head"].data.mul_(8)
        else:
            (kept if donate and way == "a kept tensor" else state.params["head"]).mul_(8)
        return step(state, case.batch(1)).params

    torch.testing.assert_close(run(donate=True), run(donate=False), rtol=0, atol=0)


def test_frozen_weights_are_stored_once_in_the_dtype_of_the_products():
    case = on_gpu_route(Case(lora={"rank": 4}))
    init, step = case.compile()
    state = step(first := init(), case.batch(0))
    dtypes = {path.startswith("lora"): x.dtype for path, x in ft.tree.flatten(state.params).items()}
    assert dtypes == {True: torch.float32, False: torch.bfloat16}
    assert state.params["head"] is first.params["head"]
    loss, _ = case.model().apply(state.params, case.batch(0))
    assert float(loss) == pytest.approx(float(step.evaluate(state, case.batch(0))["loss"]), rel=1e-3)
    assert len(list(ft.generate(step, state, [1, 2], 3))) == 3
