"""Inductor's code for a GPU, run by Triton's interpreter, against eager steps that use none of the fast kernels."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import ftrain as ft
from benchmarks.posing.gpus import GPUS
from ftrain.backends.cuda import Cuda
from tests.support.generated import backend_of, compiling_for
from tests.support.gpu import INTERPRETS
from tests.support.parity import Case
from tests.support.runs import ROOT

pytestmark = pytest.mark.skipif(
    not INTERPRETS or not torch.version.cuda, reason="needs Triton's interpreter and torch's CUDA build"
)

LIMITS = {"fp16": 0.05, "bf16": 0.15, "fp8": 0.3}
"""The largest error in a tensor's change, as a share of that change. A halved gradient gives at least 0.5."""
STEPS = 2
# Adam divides a gradient by its size, which would magnify the rounding of those near zero.
EPS = 1e-4


def backends(gpu):
    """Returns the backend of the compiled run, and that of the eager one."""
    every_kernel = frozenset(kernel.name for kernel in Cuda.kernels)
    return backend_of(gpu), backend_of(gpu, refused=every_kernel)


class Change(NamedTuple):
    """What a step added to a tensor, and the spacing of the values that each element can be stored as."""

    added: torch.Tensor
    spacing: torch.Tensor


def train(step, state, batches):
    """Returns each step's metrics, and its Change to each weight and each tensor of the optimizer's."""
    steps = []
    before = tensors_of(state)
    for batch in batches:
        state = step(state, batch)
        after = tensors_of(state)
        changes = {}
        for path, x in after.items():
            eps = torch.finfo(x.dtype).eps if x.is_floating_point() else 0
            changes[path] = Change(x.double() - before[path].double(), eps * x.double().abs())
        metrics = {name: float(state.metrics[name]) for name in ("loss", "grad_norm")}
        steps.append((metrics, changes))
        before = after
    return steps


def tensors_of(state):
    # The moments count too, since Adam and Muon move a weight alike whatever the scale of its gradient.
    tensors = ft.tree.flatten({"params": state.params, "opt": state.opt})
    return {path: x.clone() for path, x in tensors.items()}


def train_case(case, optimizer, **options):
    init, step = ft.compile(case.model(), optimizer, cuda_graphs=False, donate=True, **case.options, **options)
    return train(step, init(seed=1), [case.batch(number) for number in range(case.steps)])


def assert_same_steps(compiled, eager, limit):
    for (metrics, changes), (expected_metrics, expected_changes) in zip(compiled, eager, strict=True):
        assert any(change.added.any() for path, change in changes.items() if path.startswith("params"))
        for path, expected in expected_changes.items():
            # A softmax ignores the keys' bias, so its gradient is nothing but rounding.
            if path.endswith("k_bias"):
                continue
            # Two runs may round an element to either side when they store it.
            difference = (changes[path].added - expected.added).abs()
            error = (difference - expected.spacing).clamp(min=0).norm()
            size = expected.added.norm()
            assert error <= limit * size, f"{path} is off by {error / size:.3f} of its change"
        assert metrics["loss"] == pytest.approx(expected_metrics["loss"], rel=limit / 50)
        assert metrics["grad_norm"] == pytest.approx(expected_metrics["grad_norm"], rel=limit / 5)


def assert_compiled_is_eager(case, optimizer, gpu):
    fast, plain = backends(GPUS[gpu])
    with compiling_for(GPUS[gpu]) as graphs:
        compiled = train_case(case, optimizer, device=fast)
    assert any("@triton.jit" in graph.source for graph in graphs)
    eager = train_case(case, optimizer, device=plain, compile=False)
    assert_same_steps(compiled, eager, LIMITS[case.options["precision"]])


def small(family, precision="bf16", microbatch=None, **settings):
    options = {"precision": precision, "microbatch": microbatch}
    return Case(family, {"layers": 1, "ffn": 48} | settings, options=options, rows=2, steps=STEPS)


def clipped(optimizer):
    return ft.optim.chain(ft.optim.clip_by_global_norm(1.0), optimizer)


def adamw():
    return clipped(ft.optim.adamw(1e-3, eps=EPS))


@pytest.mark.parametrize(
    "settings",
    ["model.layers=2", "model.layers=1 train.precision=bf16-pure train.remat=selective"],
    ids=["as shipped", "on one GPU"],
)
def test_the_7b_spec_in_miniature(settings):
    overrides = [
        *["model.width=32", "model.heads=2", "model.kv_heads=2", "model.ffn=48", "model.vocab=300"],
        *["data.seq_len=16", "train.batch=2", "train.cuda_graphs=false"],
        *["optimizer.lr=0.003", "optimizer.warmup=0", f"optimizer.eps={EPS}"],
        *settings.split(),
    ]

    def train_spec(backend, *more):
        with mock.patch("ftrain.backends.backend_for", return_value=backend):
            recipe = ft.from_spec(ROOT / "specs/llama_7b.toml", *overrides, *more, donate=True)
        return train(recipe.step, recipe.init(), islice(recipe.batches(), STEPS))

    fast, plain = backends(GPUS["sm90"])
    with compiling_for(GPUS["sm90"]) as graphs:
        compiled = train_spec(fast)
    assert any("'*bf16'" in graph.source for graph in graphs)
    assert_same_steps(compiled, train_spec(plain, "train.compile=false"), LIMITS["bf16"])


def test_gpt2_with_dropout():
    assert_compiled_is_eager(small("gpt2", dropout=0.1), adamw(), "sm90")


def test_lora_on_a_llama_with_grouped_queries_and_packed_documents():
    case = replace(small("llama", kv_heads=2), lora={"targets": ["all"], "rank": 8}, documents=True)
    assert_compiled_is_eager(case, adamw(), "sm90")


def test_experts():
    case = small("llama", microbatch=1, experts=4, experts_per_token=2, expert_ffn=16, balance=0.1)
    assert_compiled_is_eager(case, ft.optim.sgd(0.5), "sm90")


def test_an_encoder_classifier_in_fp16_on_a_t4():
    assert_compiled_is_eager(replace(small("bert", "fp16"), documents=True), ft.optim.sgd(0.5), "sm75")


def test_muon():
    # Orthogonalizing magnifies the weakest directions of a gradient, in which bf16's rounding is all that there is.
    case = small("llama", "fp16")
    muon = ft.optim.muon(case.model(), 1e-3, rest=ft.optim.adamw(1e-3, eps=EPS))
    assert_compiled_is_eager(case, clipped(muon), "sm100")


def test_fp8():
    assert_compiled_is_eager(small("llama", "fp8", microbatch=1, kv_heads=4), ft.optim.sgd(0.5), "sm90")


def test_one_halved_gradient_fails_the_comparison_though_adam_hides_its_scale():
    def halve(gradients, state, params):
        return ft.tree.map_with_path(lambda path, x: x / 2 if path.endswith("mlp.up") else x, gradients), state

    case = small("llama")
    _, plain = backends(GPUS["sm90"])
    runs = []
    for update in (halve, lambda gradients, state, params: (gradients, state)):
        optimizer = ft.optim.chain(ft.optim.Transform("fault", lambda params: {}, update), adamw())
        runs.append(train_case(case, optimizer, device=plain, compile=False))
    with pytest.raises(AssertionError, match=r"mlp\.up is off"):
        assert_same_steps(*runs, max(LIMITS.values()))
