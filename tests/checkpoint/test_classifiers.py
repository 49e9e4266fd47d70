"""Classifiers beside transformers', in each direction."""

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ftrain as ft
from ftrain.interop.exporting import export
from ftrain.interop.importing import open_weights
from tests.support.outside import imported, our_logits, random_model
from tests.support.runs import lines, run
from tests.support.sources import write_records

SPEC = """
model.weights = "base"
data = {train = "train.jsonl", valid = "valid.jsonl", seq_len = 16}
train = {steps = 4, batch = 4, compile = false, device = "cpu"}
optimizer.lr = 0.02
"""


@pytest.mark.parametrize(("kind", "at"), [("bert", 0), ("roberta", 0), ("llama", -1)])
def test_an_imported_classifier_has_transformers_logits_and_class_names(tmp_path, kind, at):
    theirs = random_model(kind, AutoModelForSequenceClassification, id2label={0: "z", 1: "y", 2: "x"}, pad_token_id=1)
    theirs.save_pretrained(tmp_path)
    tokens = torch.randint(2, 259, (2, 20))
    torch.testing.assert_close(our_logits(*imported(tmp_path), tokens)[:, at], theirs(tokens).logits, atol=1e-4, rtol=0)
    assert open_weights(str(tmp_path)).config.classes == ("z", "y", "x")


@pytest.mark.parametrize(
    ("kind", "task", "lora"),
    [
        ("bert", transformers.AutoModelForPreTraining, False),
        ("bert", transformers.AutoModelForMaskedLM, True),
        ("roberta", transformers.AutoModelForMaskedLM, True),
        ("llama", transformers.AutoModelForCausalLM, True),
    ],
)
def test_transformers_gives_an_export_the_runs_validation(tmp_path, kind, task, lora):
    random_model(kind, task).save_pretrained(tmp_path / "base")
    texts = [letter * length for letter in "abc" for length in range(1, 8)]
    write_records(tmp_path / "train.jsonl", [{"text": text, "label": text[0].upper()} for text in reversed(texts)])
    write_records(tmp_path / "valid.jsonl", [{"text": text + "b", "label": text[0]} for text in texts])
    (tmp_path / "spec.toml").write_text(SPEC + "lora.rank = 2" * lora)
    out = run(tmp_path / "spec.toml", "run")
    export(str(out), tmp_path / "hf")
    loaded = [AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf")]
    assert loaded[0].config.id2label == {0: "A", 1: "B", 2: "C"}
    if lora:
        export(str(out), tmp_path / "peft", "peft")
        loaded += [peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "peft", num_labels=3)]
        assert imported(tmp_path / "peft")[0].config.classes == ("A", "B", "C")
    tokenizer, last = AutoTokenizer.from_pretrained(tmp_path / "hf"), lines(out, "valid_loss")[-1]
    wanted = torch.tensor(["abc".index(text[0]) for text in texts])
    for theirs in loaded:
        logits = torch.cat([theirs.eval()(torch.tensor([tokenizer(text + "b").input_ids])).logits for text in texts])
        assert last["valid_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, wanted).item(), abs=1e-4)
        assert last["valid_accuracy"] == pytest.approx((logits.argmax(1) == wanted).float().mean().item())
    write_records(tmp_path / "valid.jsonl", [{"text": "a", "label": "A"}, {"text": "d", "label": "D"}])
    with pytest.raises(ft.UserError, match="line 2: the label 'D' is not among"):
        run(tmp_path / "spec.toml", "other")
    write_records(tmp_path / "train.jsonl", [{"text": "a", "label": each} for each in (0, 1, "#REF!")])
    with pytest.raises(ft.UserError, match="line 3: the label '#REF!' is no integer"):
        run(tmp_path / "spec.toml", "other")
