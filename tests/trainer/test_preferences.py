"""DPO and other objectives on preference pairs."""

import json
import math
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ftrain as ft
from ftrain.data.mixture import Mixture
from ftrain.runtime.step import Step
from tests.support.gpu import GpuOnCpu
from tests.support.layouts import draw
from tests.support.outside import our_logits, random_transformers_model
from tests.support.pairs import PairsCase, random_pairs, rows_of
from tests.support.parity import Case, assert_close_updates, assert_parity
from tests.support.runs import ROOT, assert_same_run, invoke, lines, run
from tests.support.sources import chat, chat_tokenizer, opened, write_records

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}" + (
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PAIRS = [
    {"prompt": f"{n} + {n * n}?", "chosen": f"It is {n + n * n}." + "!" * n, "rejected": "No idea" * (1 + n % 3)}
    for n in range(12)
]


@pytest.fixture
def pairs_spec(spec):
    write_records(spec.parent / "pairs.jsonl", PAIRS)
    text = spec.read_text().replace("text.txt", "pairs.jsonl").replace("seq_len = 8", "seq_len = 128\nvalid = 0.25")
    spec.write_text(text.replace("batch = 12", "batch = 2").replace("layers = 2", "layers = 1"))
    return spec


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("llama", {"window": 3}), ("gpt2", {})])
def test_a_packed_pair_has_the_log_probabilities_of_its_two_texts_read_apart(family, settings):
    def spread(params):
        return ft.tree.map(lambda x: x * 10 if x.ndim > 1 else x, params)

    base, pairs = Case(family, settings).model(), random_pairs(0, 6, 101)
    init, step = ft.compile(ft.models.on_pairs(base), compile=False, device="cpu")
    batch = Mixture([rows := rows_of(pairs, 30)], 30).batch(range(rows.count), 0, False)
    found, expected = step.log_probs(init(params=(params := spread(base.init()))), batch), []
    for prompt, *replies in pairs:
        for reply in replies:
            log_probs = our_logits(base, params, torch.tensor([prompt + reply]))[0].log_softmax(-1)
            expected += log_probs[range(len(prompt) - 1, len(prompt + reply) - 1), reply].tolist()
    assert rows.count < 6 and found[batch["targets"] >= 0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 25))])
def test_dpo_on_a_random_layout_equals_one_process(seed):
    case = draw(seed, ranks=(2, 4) if seed == 1 else (2, 3, 4, 6, 8))
    lora = {"rank": 2} if seed % 3 == 0 else None
    assert_parity(PairsCase(**vars(case) | {"length": 8 * case.mesh["cp"], "lora": lora}))


@pytest.mark.parametrize(("mesh", "window"), [({"cp": 2}, None), pytest.param({}, 3, marks=pytest.mark.thorough)])
def test_the_gpus_kernels_keep_the_replies_apart(mesh, window):
    options = {"device": GpuOnCpu(has_triton=False), "precision": "fp16"}
    assert_close_updates(PairsCase(settings={"window": window}, mesh=mesh, options=options, rows=4, length=24, steps=2))


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_losses_and_updates_equal_trls(pairs_spec, lora):
    import datasets
    import peft
    import transformers
    import trl

    folder, model = pairs_spec.parent, random_transformers_model("llama2")
    model.resize_token_embeddings(259, mean_resizing=False)
    model.save_pretrained(folder / "base")
    chat_tokenizer(folder / "base", TEMPLATE)
    if lora:
        peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")).save_pretrained(folder / "start")
    (folder / "dpo.toml").write_text(
        f'model.weights = "base"\n{"lora.weights = " + repr("start") if lora else ""}\ndpo.beta = 0.2\n'
        'data = {train = "pairs.jsonl", seq_len = 128, pack = false}\n'
        'train = {steps = 4, batch = 12, compile = false, device = "cpu"}\n'
        'optimizer = {lr = 1e-3, eps = 1e-5, weight_decay = 0, schedule = "constant"}'
    )
    invoke("export", out := run(folder / "dpo.toml", "run"), folder / "tuned", "--dtype", "fp32")

    def turns(record):
        return {key: [{"role": "user" if key == "prompt" else "assistant", "content": x}] for key, x in record.items()}

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    theirs = peft.PeftModel.from_pretrained(theirs, folder / "start", is_trainable=True) if lora else theirs
    settings = {"adam_beta2": 0.95, "adam_epsilon": 1e-5, "lr_scheduler_type": "constant", "learning_rate": 1e-3}
    settings |= {"max_steps": 4, "per_device_train_batch_size": 12, "logging_steps": 1, "save_strategy": "no"}
    config = trl.DPOConfig(str(folder / "trl"), beta=0.2, use_cpu=True, bf16=False, report_to="none", **settings)
    data, tokenizer = datasets.Dataset.from_list(list(map(turns, PAIRS))), transformers.AutoTokenizer
    trainer = trl.DPOTrainer(
        theirs, None, config, train_dataset=data, processing_class=tokenizer.from_pretrained(folder / "base")
    )
    trainer.train()
    for ours, logged in zip(lines(out), trainer.state.log_history, strict=False):
        assert [ours["loss"], ours["margin"]] == pytest.approx([logged["loss"], logged["rewards/margins"]], abs=1e-3)
    start, tuned = (load_file(folder / name / "model.safetensors") for name in ("base", "tuned"))
    expected = (trainer.model.merge_and_unload() if lora else trainer.model).state_dict()
    errors, changes = (torch.stack([(each[k] - expected[k]).norm() for k in tuned]).norm() for each in (tuned, start))
    assert lines(out)[-1]["loss"] < math.log(2) - 0.01 and errors < 1e-3 * changes


def test_a_resume_equals_the_straight_run_and_scores_no_pair_twice(pairs_spec):
    straight = run(pairs_spec, "straight")
    run(pairs_spec, "resumed", "train.stop_at=1")
    with mock.patch.object(Step, "log_probs", autospec=True, side_effect=Step.log_probs) as scoring:
        run(pairs_spec, "resumed", "train.stop_at=5")
        late = scoring.call_count
        assert_same_run(resumed := run(pairs_spec, "resumed"), straight, 1e-6)
        found = json.loads(invoke("eval", resumed, "--json"))
        assert scoring.call_count == late > 0
    first, last = lines(straight)[0], lines(straight, "valid_loss")[-1]
    assert first["loss"] == pytest.approx(math.log(2)) and last["valid_accuracy"] == 1 and last["valid_margin"] > 0
    assert (found["pairs"], found["loss"]) == (3, pytest.approx(last["valid_loss"], abs=1e-5))
    # With the stored values damaged, the reference is made again from the weights that the run started from.
    next((resumed / "reference").iterdir()).write_text("damaged")
    assert json.loads(invoke("eval", resumed, "--json")) == pytest.approx(found, abs=1e-5)


def test_an_objective_of_ones_own_trains_and_needs_no_reference(pairs_spec):
    own = f"objective.name={ROOT}/examples/simpo.py:simpo"
    out = run(pairs_spec, "run", own, "objective.gamma=0.0")
    assert lines(out)[-1]["loss"] < lines(out)[0]["loss"] - 0.1 and not (out / "reference").exists()
    assert len((ROOT / "examples/simpo.py").read_text().splitlines()) <= 20
    for overrides, message in [
        ((own, "objective.gama=1"), "unexpected keyword argument 'gama'"),
        ((own, "dpo.beta=1.0"), "names another loss"),
        (("dpo.beta=1.0", "data.train=builtin"), "has no `chosen`"),
        (("data.valid=builtin",), "all sources preference pairs"),
    ]:
        with pytest.raises(ft.UserError, match=message):
            run(pairs_spec, "other", *overrides)


def test_a_preference_objective_refuses_a_model_that_would_mix_the_replies():
    case = PairsCase()
    with pytest.raises(ft.UserError, match="on_pairs"):
        replace(Case().model(), objective=ft.objectives.dpo).apply(case.model().init(), case.batch(0))


def turn(speaker, text):
    return {"from": speaker, "value": text}


def messages(*contents):
    return chat(*contents)["messages"]


SHAPES = {
    "TRL, conversational": {
        "prompt": messages("a", "b", "c"),
        "chosen": messages("", "yes")[1:],
        "rejected": messages("", "no")[1:],
    },
    "whole chats": {"chosen": messages("a", "b", "c", "yes"), "rejected": messages("a", "b", "c", "no")},
    "UltraFeedback": {
        "prompt": "a",
        "messages": messages("a", "b", "c", "yes"),
        "chosen": messages("a", "b", "c", "yes"),
        "rejected": messages("a", "b", "c", "no"),
    },
    "hh-rlhf": {
        side: f"\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: {x}"
        for side, x in (("chosen", "yes"), ("rejected", "no"))
    },
    "ShareGPT": {
        "conversations": [turn("human", "a"), turn("gpt", "b"), turn("human", "c")],
        "chosen": turn("gpt", "yes"),
        "rejected": turn("gpt", "no"),
    },
    "Alpaca": {"instruction": "c", "history": [["a", "b"]], "Chosen": "yes", "Rejected": "no"},
    "cells": {"prompt": "c", "history": '[["a", "b"]]', "chosen": json.dumps(turn("gpt", "yes")), "rejected": "no"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_record_gives_the_same_pair(shape, tmp_path):
    tokenizer = chat_tokenizer(tmp_path / "tokenizer", TEMPLATE)
    found = opened(write_records(tmp_path / "a.jsonl", [SHAPES[shape]]), tokenizer)
    parts = [
        [tokenizer.decode(x[(found.types == n) & (x >= 0)].tolist()) for n in range(3)]
        for x in (found.tokens, found.targets)
    ]
    prompt = "[user]a<|eos|>[assistant]b<|eos|>[user]c<|eos|>[assistant"
    assert parts == [[prompt, "]yes", "]no"], ["", "yes<|eos|>", "no<|eos|>"]] and not found.notes


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "line 13: the record has no rejected"),
        ({"prompt": "a", "chosen": 1.5, "rejected": [1]}, "line 13: the messages must be a list"),
        ({"prompt": "a", "chosen": "b", "rejected": ""}, "have no rejected.*line 13"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "two equal replies.*line 13"),
        ({"chosen": messages("a", "b"), "rejected": messages("c", "b")}, "no prompt that both sides share.*line 13"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, None),
    ],
    ids=range(6),
)
def test_a_malformed_pair_is_told_with_its_line(record, message, tmp_path):
    try:
        said = " ".join(opened(write_records(tmp_path / "a.jsonl", [*PAIRS, record])).notes)
    except ft.UserError as error:
        said = str(error)
    assert re.search(message, said) and "a.jsonl" in said if message else not said


def test_an_overlong_pair_keeps_its_prompt_and_the_start_of_both_replies():
    rows = rows_of([[[1, 2, 3], [4] * 9, [5, 6]], [[7] * 8, [4], [5]], [[1], [4] * 9, [5] * 9]], 8)
    batch = Mixture([rows], 8).batch(range(2), 0, False)
    assert rows.unanswered == 1 and batch["targets"].tolist() == [[-100, -100, 4, 4, 4, 4, 5, 6], [4] * 4 + [5] * 4]
    np.testing.assert_equal(batch["positions"][0].numpy(), [0, 1, 2, 3, 4, 5, 2, 3])
