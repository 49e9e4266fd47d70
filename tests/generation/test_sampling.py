from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import ftrain as ft
from ftrain.data.tokenizers import load_tokenizer
from ftrain.generation import Sampling
from ftrain.generation.prompting import Prompting
from tests.support import library, on_each_rank
from tests.support.layouts import draw
from tests.support.outside import random_transformers_model
from tests.support.parity import Case
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, None) for name in ("gpt2", "llama3", "mistral", "qwen3")),
        pytest.param("llama3", "inductor", marks=pytest.mark.thorough),
    ],
)
def test_greedy_sampling_equals_transformers(tmp_path, name, backend):
    theirs = random_transformers_model(name)
    theirs.save_pretrained(tmp_path)
    base, prompts = ft.pretrained(tmp_path), [[5, 9, 33], [7], list(range(20)), [2, 1], [4] * 9]
    init, step = ft.compile(base.model, compile=backend or False, device="cpu")
    # With one token in eight an end, texts finish at different times, and their slots are used again.
    stop = list(range(0, 100, 8))
    found = ft.sample(step, state := init(weights=base), prompts, 12, 0.0, stop=stop, batch=2)
    for prompt, completion in zip(prompts, found, strict=True):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "eos_token_id": stop, "attention_mask": torch.ones_like(ids)}
        text = theirs.generate(ids, max_new_tokens=12, **options)
        assert completion.ids == text[0, len(prompt) :].tolist()
        log_probs = theirs(text).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert completion.log_probs == pytest.approx(
            log_probs[range(len(log_probs)), completion.ids].tolist(), abs=1e-4
        )
    expected = theirs.generate(torch.tensor(prompts[:1]), max_new_tokens=30, do_sample=False, eos_token_id=None)
    assert list(ft.generate(step, state, prompts[0], 30, stop=())) == expected[0, 3:].tolist()


@pytest.mark.parametrize("mesh", [{"tp": 2, "cp": 2}, {"fsdp": 2, "pp": 2}])
def test_a_mesh_samples_what_one_process_does(mesh):
    case, options = Case(lora={"rank": 2}, mesh=mesh), {"temperature": 0.05, "seed": 3}
    expected = on_each_rank.generated(Case(lora={"rank": 2}), [1, 2, 3], **options)
    assert on_ranks(4, on_each_rank.generated, case, [1, 2, 3], **options) == [expected] * 4
    assert len(expected) == 6


def test_generation_ends_where_the_positions_do():
    case = Case("gpt2", {"context": 4})
    assert len(on_each_rank.generated(case, [1, 2, 3])) == 2
    with pytest.raises(ft.UserError, match="4 positions"):
        on_each_rank.generated(case, [1] * 5)


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (3, 1.0), (None, 0.7), (5, 0.8)])
def test_draws_follow_transformers_distribution(top_k, top_p):
    logits = scores = torch.tensor([[0.3, 2.0, -1.0, 1.5, 0.0, 1.0, 0.9]])
    for warper in (TemperatureLogitsWarper(1.5), TopKLogitsWarper(top_k or 7), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    drawn = Counter(Sampling(1, 1.5, top_k, top_p).choose(logits.expand(2000, -1), range(2000)).tolist())
    assert drawn.keys() == set(scores[0].isfinite().nonzero()[:, 0].tolist())
    assert [drawn[id] / 2000 for id in range(7)] == pytest.approx(scores.softmax(1)[0].tolist(), abs=0.035)


def test_a_character_that_spans_tokens_is_streamed_whole():
    assert list(Prompting(load_tokenizer("bytes"), False, 259, {}).spell([65], "é😀a".encode())) == ["é", "😀", "a"]


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=pytest.mark.thorough) if seed else 0 for seed in range(30)])
def test_a_random_layout_samples_what_one_process_does(seed):
    case = draw(seed, ranks=(2, 3, 4, 6, 8) if seed else (2,))
    options = case.options | {"pipeline": None}
    ids, log_probs, scored = on_each_rank.sampled(replace(case, mesh={}, options=options))
    assert len(set(map(len, ids))) > 1 and log_probs == pytest.approx(scored, abs=1e-4)
    for found in on_ranks(case.ranks, on_each_rank.sampled, case):
        assert found[0] == ids and found[1] == pytest.approx(log_probs, abs=1e-4)


def test_the_grpo_example_is_the_same_run_on_fsdp(thorough):
    rounds = 100 if thorough else 3
    alone = library.example_losses("grpo", {}, rounds)
    assert on_ranks(2, library.example_losses, "grpo", {"fsdp": 2}, 3)[0] == pytest.approx(alone[:3], abs=1e-6)
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 100
    assert not thorough or sum(alone[-10:]) > 2 * sum(alone[:3]) * 10 / 3


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_activations_that_overflow_fp16_are_an_error_and_no_text(temperature):
    model = Case(settings={"layers": 1}).model()
    params = ft.tree.map_with_path(lambda path, x: 1e4 * x if ".mlp." in path else x, model.init())
    init, step = ft.compile(model, precision="fp16", compile=False, device="cpu")
    with pytest.raises(RuntimeError, match=r"prompt 0 are not finite.*overflow fp16"):
        ft.sample(step, init(params=params), [[1, 2, 3]], 2, temperature, top_p=0.9)
