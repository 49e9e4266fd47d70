"""Each shipped spec in miniature, and the commands that use its run, on four kinds of pretend GPU."""

import json
import math
from unittest import mock

import pytest
import torch

from ftrain.backends import find_backend
from ftrain.backends.grouped import LOOPED
from ftrain.trainer import loop
from tests.gpu.test_specs import write_stand_ins
from tests.support.pretend import on_pretend_gpu
from tests.support.pretend.checks import no_waits_in_warm_steps, no_warnings
from tests.support.pretend.driver import CAPABILITIES, plug_in
from tests.support.pretend.memory import allocator
from tests.support.pretend.stream import stream
from tests.support.runs import ROOT, invoke, lines

SMALL = "model.layers=2 model.width=64 model.heads=4 data.seq_len=64 train.batch=4 eval.rows=4"
MINIATURES = {
    "tiny": SMALL,
    "tiny_muon": SMALL,
    "tiny_experts": f"{SMALL} model.experts=4",
    "mixture": SMALL,
    "gpt2_124m": f"{SMALL} model.vocab=1001 model.context=64 train.microbatch=2",
    "llama_124m_muon": f"{SMALL} model.vocab=1024 train.microbatch=2",
    "llama_7b": f"{SMALL} model.kv_heads=4 model.ffn=176 model.vocab=512 train.batch=2 train.precision=auto",
    "qwen3_30b_a3b": f"{SMALL} model.kv_heads=2 model.head_dim=16 model.vocab=1024 model.experts=8 "
    "model.experts_per_token=2 model.expert_ffn=24 mesh.ep=1 train.batch=2",
    "chat": "model.weights={models}/llama data.seq_len=256",
    "instructions_lora": "model.weights={models}/llama",
    "preferences": "model.weights={models}/llama data.seq_len=256 train.batch=2",
    "classify": "model.weights={models}/bert",
}
# Inductor has no code for the pretend GPU, and an eager step is captured only on request.
EAGER = "train.compile=false train.cuda_graphs=true"
TRAINING_PEAK = 3_800_000
"""The bytes that the miniature of tiny.toml takes to train."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_stand_ins(folder)
    return folder


def train(name, out, models=None, steps=5):
    """Runs a spec's miniature, and returns the peak that the memory check predicted."""
    overrides = f"{MINIATURES[name].format(models=models)} {EAGER} train.steps={steps} optimizer.warmup=1"
    estimates = []

    def check_fit(job, step, real=loop.check_fit):
        estimates.append(real(job, step))
        return estimates[0]

    with mock.patch.object(loop, "check_fit", check_fit):
        invoke("run", ROOT / "specs" / f"{name}.toml", f"out={out}", "eval.max_tokens=3", *overrides.split())
    return estimates[0].fullest.peak


def test_every_shipped_spec_has_a_miniature():
    assert set(MINIATURES) == {file.stem for file in (ROOT / "specs").glob("*.toml")}


def _specs_and_gpus():
    """Every spec on every GPU, of which only --thorough runs all: the others take the GPUs in turn."""
    for spec_number, name in enumerate(MINIATURES):
        for gpu_number, gpu in enumerate(CAPABILITIES):
            is_its_turn = (spec_number - gpu_number) % len(CAPABILITIES) == 0
            always = is_its_turn or (name, gpu) in [("llama_7b", "H100"), ("qwen3_30b_a3b", "H100")]
            yield pytest.param(name, gpu, marks=() if always else pytest.mark.thorough)


@pytest.mark.parametrize(("name", "gpu"), list(_specs_and_gpus()))
@on_pretend_gpu
def test_a_shipped_spec_trains_without_waiting_in_the_predicted_memory(name, gpu, models, tmp_path):
    before = allocator.allocated()
    # Without a grouped GEMM, the host reads each expert's number of rows, and the step cannot be captured.
    loops = "model.experts" in MINIATURES[name] and find_backend().grouped_kernel(torch.bfloat16) is LOOPED
    with no_warnings(), no_waits_in_warm_steps(allowed=["ftrain.backends.grouped"] if loops else []):
        predicted = train(name, tmp_path, models)

    peak = allocator.peak - before
    assert abs(peak - predicted) <= 0.1 * predicted, f"The peak is {peak:,} bytes, and {predicted:,} were predicted."
    assert loops or stream.replays > 0
    steps = lines(tmp_path)
    assert len(steps) == 5 and all(math.isfinite(line["loss"]) for line in steps), steps


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    """A language model and a classifier, trained on the CPU."""
    folder = tmp_path_factory.mktemp("runs")
    for name in ("tiny", "classify"):
        overrides = f"{MINIATURES[name].format(models=models)} train.steps=2 optimizer.warmup=1 train.device=cpu"
        invoke("run", ROOT / "specs" / f"{name}.toml", f"out={folder / name}", *f"{overrides} {EAGER}".split())
    (folder / "prompts.txt").write_text("The\nTo be, or not\nA\n")
    return folder


@pytest.mark.parametrize("gpu", CAPABILITIES)
@on_pretend_gpu
def test_generate_predict_and_eval_capture_by_default_and_take_less_memory_than_training(gpu, runs):
    def run(*arguments):
        plug_in(gpu)
        before = allocator.allocated()
        with no_warnings():
            output = invoke(*arguments)
        peak = allocator.peak - before
        assert peak < TRAINING_PEAK, f"{arguments[0]} takes {peak:,} bytes."
        return output

    assert run("generate", runs / "tiny", "--prompt", "The", "--max-tokens", 6)
    assert stream.captures == 1

    completions = run("predict", runs / "tiny", runs / "prompts.txt", "eval.max_tokens=6").splitlines()
    assert stream.captures == 1 and len(completions) == 3

    scores = json.loads(run("eval", runs / "tiny", "--json", "train.batch=2", "eval.rows=8"))
    assert stream.captures == 1
    expected = json.loads(invoke("eval", runs / "tiny", "--json", "train.batch=2", "eval.rows=8", "train.device=cpu"))
    assert scores["loss"] == pytest.approx(expected["loss"], rel=1e-3), (scores, expected)

    labels = run("predict", runs / "classify", runs / "prompts.txt").splitlines()
    assert [0.5 <= json.loads(line)["score"] <= 1 for line in labels] == [True] * 3, labels
