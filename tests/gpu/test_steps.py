"""Whole steps on a card, against plain autograd on the CPU."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import ftrain as ft
from ftrain.backends.cuda import Cuda
from ftrain.backends.cuda.graphs import CudaGraphs
from tests.support.gpu import ON_A_CARD, GpuOnCpu
from tests.support.pairs import PairsCase
from tests.support.parity import Case, assert_close_updates, assert_parity
from tests.support.replaying import (
    Changing,
    assert_decoding_follows_a_plain_pass,
    counting_replays,
    sample_between_steps,
)
from tests.support.runs import ROOT

SIZES = {"width": 128, "ffn": 256, "vocab": 1001, "dropout": 0.1}
MIB = 1 << 20


def scratch(nbytes):
    torch.empty(nbytes, dtype=torch.uint8, device="cuda")[:1].zero_()


def on_card(case, **options):
    return replace(case, options={"device": "cuda", "compile": True, "donate": True} | options)


def changing(family="llama", **more):
    settings = SIZES | ({"context": 256} if family == "gpt2" else {}) | more.pop("settings", {})
    return Changing(family, settings, rows=4, length=256, steps=8, clip=1.0, **more)


@pytest.fixture
def replays():
    with counting_replays(torch.cuda.CUDAGraph) as replay:
        yield replay


def only_on_a_card(test):
    return ON_A_CARD[0](ON_A_CARD[1](test))


@only_on_a_card
def test_fp32_equals_a_cpu_eagerly_and_replayed(replays):
    for family in ("llama", "gpt2"):
        assert_parity(on_card(Case(family, SIZES, documents=True), compile=False, microbatch=4), tolerance=2e-4)
    assert_parity(on_card(Case(settings=SIZES, optimizer="adamw", steps=5)), tolerance=2e-4)
    assert replays.called


@only_on_a_card
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (changing(), {"precision": "bf16", "microbatch": 2}),
        (changing("gpt2"), {"precision": "bf16", "donate": False}),
        (changing(settings={"window": 37}), {"precision": "fp16", "remat": "full"}),
        (changing(lora={"targets": ["all"]}), {"precision": "bf16"}),
        (PairsCase(settings=SIZES, rows=4, length=256, steps=6, clip=1.0), {"precision": "bf16"}),
        # Each token takes every expert, since rounding may change a choice.
        (changing(settings={"experts": 4, "experts_per_token": 4}), {"precision": "bf16", "microbatch": 2}),
        (changing("deepseek", settings={"kv_latent": 32, "rope_dim": 16}), {"precision": "bf16"}),
        (changing("gemma", settings={"window": 37, "global_layers": (1,)}), {"precision": "bf16"}),
        (changing(), {"precision": "bf16-pure"}),
        (changing(), {"precision": "fp8", "microbatch": 2}),
        (Case("gpt2", SIZES | {"ffn": 2048}, rows=32, length=64, steps=4), {"precision": "bf16"}),
    ],
    ids=["packed", "pure", "window", "lora", "dpo", "experts", "latent", "gemma", "bf16-pure", "fp8", "plain rows"],
)
def test_a_compiled_and_replayed_run_follows_fp32(case, options, caplog, replays):
    assert_close_updates(on_card(case, **options))
    assert replays.called and "could not be captured" not in caplog.text


@only_on_a_card
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (changing("gpt2"), {"precision": "bf16"}),
        (changing(), {"precision": "bf16", "microbatch": 2}),
        (changing("gemma", lora={"targets": ["all"]}), {"precision": "fp16", "remat": "full"}),
        (changing(settings={"experts": 4, "experts_per_token": 4}), {"precision": "fp16", "microbatch": 2}),
        (changing(), {"precision": "fp8", "microbatch": 2}),
    ],
    ids=["gelu", "swiglu", "geglu with lora", "experts in fp16", "fp8"],
)
def test_our_own_matmuls_follow_fp32_at_any_size(case, options, caplog, replays):
    assert_close_updates(on_card(case, device=replace(Cuda.here(), least_fused=1), **options))
    assert replays.called
    assert not caplog.text


@only_on_a_card
def test_replayed_evaluation_equals_the_plain_sums(replays):
    init, step = (case := on_card(changing(), precision="bf16", cuda_graphs=True)).compile()
    state, evaluated = init(seed=1), replace(case, settings=case.settings | {"dropout": 0.0}).model()
    for number in range(9):
        sums, (total, count) = (
            step.evaluate(state, case.batch(number)),
            evaluated.apply(evaluated.init(1), case.batch(number)),
        )
        assert (float(sums["loss"]), int(sums["count"])) == (pytest.approx(float(total), rel=2e-4), int(count))
    assert replays.called


@only_on_a_card
@pytest.mark.parametrize("compile", [False, True])
def test_replayed_decoding_has_the_log_probabilities_of_a_plain_pass(compile, caplog, replays):
    assert_decoding_follows_a_plain_pass(device="cuda", compile=compile)
    assert replays.call_count > 15 and "could not be captured" not in caplog.text


@only_on_a_card
def test_twenty_calls_of_sample_between_steps_capture_once(caplog, replays):
    sample_between_steps(on_card(Case("gemma", rows=2), compile=False, precision="fp16"), calls=20)
    graphs = {call.args[0] for call in replays.call_args_list}
    assert len(graphs) == 1 and replays.call_count == 38 and "could not be captured" not in caplog.text


@only_on_a_card
def test_a_graph_is_charged_for_its_own_memory_and_the_peak_stays():
    graphs = CudaGraphs()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    free, _ = torch.cuda.mem_get_info()
    scratch(int(0.6 * free))
    peak = torch.cuda.max_memory_allocated()

    needed = graphs.measure(lambda: scratch(64 * MIB))
    assert 40 * MIB <= needed <= 96 * MIB and torch.cuda.max_memory_allocated() == peak
    assert graphs.has_room(needed) and not graphs.has_room(free // 2)
    torch.cuda.reset_peak_memory_stats()


@only_on_a_card
def test_a_failed_capture_leaves_the_allocator_and_other_graphs_working():
    graphs = Cuda().capturer()
    counter = torch.zeros((), device="cuda")
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    with pytest.raises(RuntimeError):
        graphs.capture(lambda: (scratch(256 * MIB), counter.item()))
    # An allocator that believed itself to be capturing would give back neither this nor the failed capture's memory.
    scratch(256 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved < 64 * MIB

    earlier = graphs.capture(lambda: counter.add_(1))
    with pytest.raises(RuntimeError):
        graphs.capture(counter.item)
    later = graphs.capture(lambda: counter.add_(10))
    earlier.replay()
    later.replay()
    assert counter.item() == 11


_STALLING = """
import torch
import ftrain as ft
from ftrain.runtime.watchdog import Watchdog

mark_end = Watchdog.mark_end
# A kernel that spins for about a minute, inside the graph.
Watchdog.mark_end = lambda watchdog: (torch.cuda._sleep(10**11), mark_end(watchdog))
init, step = ft.compile(ft.models.mlp(inputs=3), ft.optim.sgd(0.1), compile=False, cuda_graphs=True, timeout=2)
state = init()
for _ in range(3):
    state = step(state, {"x": torch.ones(4, 3), "y": torch.ones(4, 1)})
    float(state.metrics["loss"])
"""


@only_on_a_card
def test_a_stalled_replay_ends_the_process_at_the_timeout():
    done = subprocess.run([sys.executable, "-c", _STALLING], cwd=ROOT, capture_output=True, text=True, timeout=50)
    assert done.returncode == 1 and "waited 2 s for its GPU to finish step 3" in done.stderr, done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_CARD)])
def test_grouped_experts_equal_a_loop_with_uneven_and_empty_groups(device):
    random = torch.Generator().manual_seed(0)
    shapes = (333, 64), (333, 3), (12, 40, 64), (12, 40, 64), (12, 64, 40), (333, 64)
    *inputs, dy = ((torch.randn(shape, generator=random) / 4).bfloat16() for shape in shapes)
    choices = (torch.rand(333, 12, generator=random) * (torch.arange(12) % 5 > 0)).topk(3).indices
    x, gates, *stacks = wide = [each.float().requires_grad_() for each in inputs]
    expected = [y := ft.nn.experts(x, choices, gates, *stacks), *torch.autograd.grad(y, wide, dy.float())]
    x, gates, *stacks = narrow = [each.to(device).requires_grad_() for each in inputs]
    backend = Cuda.here() if device == "cuda" else GpuOnCpu()
    y = backend.experts(x, gates.float(), choices.to(device), [[each] for each in stacks], None, compiled=False)
    for found, truth in zip([y, *torch.autograd.grad(y, narrow, dy.to(device))], expected, strict=True):
        assert (found.float().cpu() - truth).norm() < 0.02 * truth.norm()


@only_on_a_card
def test_a_run_goes_on_after_a_capture_fails(caplog):
    @dataclass(frozen=True, kw_only=True)
    class Failing(Cuda):
        def capturer(self):
            real = super().capturer()
            capturer = mock.Mock(measure=real.measure)
            capturer.capture = lambda work: real.capture(lambda: (work(), torch.ones((), device="cuda").item()))
            return capturer

    options = {"device": Failing(), "compile": False, "cuda_graphs": True, "precision": "bf16"}
    assert_close_updates(on_card(changing(), **options))
    assert caplog.text.count("could not be captured") == 1
    assert torch.randn(1000, device="cuda").std() > 0.5


@only_on_a_card
def test_muon_iterates_in_bf16_and_follows_the_cpu():
    def change(device):
        model = Case(settings=SIZES).model()
        init, step = ft.compile(model, ft.optim.muon(model, 1e-2), precision="fp32", device=device, compile=False)
        before = init()
        return (
            step(before, Case().batch(0)).params["blocks"][0]["mlp"]["up"] - before.params["blocks"][0]["mlp"]["up"]
        ).cpu()

    found, expected = change("cuda"), change("cpu")
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.2


@pytest.mark.parametrize(
    ("device", "layouts"),
    [
        pytest.param("pretend", "pp=2", marks=pytest.mark.thorough),
        *(
            pytest.param("cuda", layouts, marks=ON_A_CARD)
            for layouts in ("fsdp=2 dp=2,zero1 pp=2", "tp=2 cp=2", "tp=2,compile", "fsdp=2,tp=2 fsdp=2,pp=2 cp=2,dp=2")
        ),
        *(
            pytest.param(device, "fsdp=2,experts pp=2,zero-bubble", marks=marks)
            for device, marks in (("pretend", pytest.mark.thorough), ("cuda", ON_A_CARD))
        ),
    ],
)
def test_ranks_on_one_card_follow_one_process_and_end_without_a_warning(device, layouts):
    ranks = 2 ** layouts.split()[0].count("=")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "-m", "tests.support.launched", device, *layouts.split()],
        cwd=ROOT,
        env=os.environ | {"NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.count("agrees") == ranks * len(layouts.split()), done.stderr
    assert "warning" not in done.stderr.lower()
