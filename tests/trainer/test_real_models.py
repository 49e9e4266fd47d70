"""The shipped fine-tuning specs on real models and data, beside transformers and PEFT."""

from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ftrain as ft
from ftrain.interop.exporting import export
from tests.support.outside import assert_same_logits, hub_model, imported, load_transformers, our_logits, shared_file
from tests.support.runs import ROOT, lines, run

pytestmark = pytest.mark.thorough

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples_of(batch):
    """Each alone, as transformers takes them."""
    for tokens, targets, documents in zip(batch["tokens"], batch["targets"], batch["documents"], strict=True):
        yield from ((tokens[documents == n][None], targets[documents == n]) for n in documents.unique() if n >= 0)


def test_lora_lowers_held_out_loss_with_pefts_losses_and_peft_loads_it(tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(load_transformers(hub_model(SMOL)), config)
    theirs.save_pretrained(tmp_path / "start")
    spec = ROOT / "specs/instructions_lora.toml"
    settings = [f"data.train={shared_file('instruction-data.json')}", f"lora.weights={tmp_path}/start", "train.steps=6"]
    out = run(
        spec, str(tmp_path / "run"), *settings, "eval.rows=8", "eval.max_tokens=16", "optimizer.schedule=constant"
    )
    before, after = (line["valid_loss"] for line in lines(out, "valid_loss"))
    assert after < before
    trained = [p for p in theirs.parameters() if p.requires_grad]
    optimizer, differences = torch.optim.AdamW(trained, 1e-3, (0.9, 0.95), weight_decay=0), []
    for line, batch in zip(lines(out), ft.from_spec(spec, *settings).batches(), strict=True):
        sums = (
            torch.nn.functional.cross_entropy(theirs(x).logits[0], y, reduction="sum") for x, y in examples_of(batch)
        )
        (loss := sum(sums) / (batch["targets"] != -100).sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        differences.append(abs(line["loss"] - loss.item()))
    print(f"LocalState-out loss {before:.3f} to {after:.3f}; losses within {max(differences):.1g} of PEFT's.")
    assert max(differences) < 1e-3
    export(str(out), tmp_path / "adapter", "peft")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    assert_same_logits(*imported(out, merged=False), loaded.eval())


def test_bert_learns_yelps_sentiment_and_transformers_predicts_the_same(tmp_path):
    hub_model("google-bert/bert-base-uncased")
    rows = shared_file("yelp_labelled.txt").read_text().splitlines(keepends=True)
    for name, part in (("train", rows[:800]), ("valid", rows[800:])):
        (tmp_path / f"{name}.txt").write_text("".join(part))
    out = run(
        ROOT / "specs/classify.toml",
        str(tmp_path / "run"),
        *(f"data.{n}={tmp_path}/{n}.txt" for n in ("train", "valid")),
    )
    export(str(out), tmp_path / "hf")
    theirs, tokenizer = (
        each.from_pretrained(tmp_path / "hf") for each in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    texts, labels = zip(*(row.split("\t") for row in rows[800:]), strict=True)
    model, params = imported(out)
    model = replace(model.config, dropout=0.0).build()
    with torch.no_grad():
        predicted = theirs(**tokenizer(list(texts), padding=True, return_tensors="pt")).logits.argmax(1).tolist()
        assert predicted == [
            int(our_logits(model, params, torch.tensor([tokenizer(text).input_ids]))[0, 0].argmax()) for text in texts
        ]
    accuracy = sum(guess == int(label) for guess, label in zip(predicted, labels, strict=True)) / 200
    print(f"Accuracy {accuracy:.1%}.")
    assert lines(out, "valid_loss")[-1]["valid_accuracy"] == pytest.approx(accuracy) and accuracy >= 0.9


@pytest.mark.parametrize("name", ["instructions_lora", "chat", "classify", "mixture", "tiny_muon"])
def test_a_shipped_spec_trains_as_it_comes(tmp_path, name):
    hub_model(SMOL)
    out = run(
        ROOT / f"specs/{name}.toml",
        str(tmp_path / "run"),
        "train.steps=1",
        "train.compile=false",
        "eval.rows=1",
        "eval.max_tokens=2",
    )
    assert lines(out)[0]["loss"] > 0
