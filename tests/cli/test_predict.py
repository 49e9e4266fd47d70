"""`ftrain predict`, and conversations."""

import json
from unittest import mock

import pytest
import torch
import transformers

import ftrain as ft
from ftrain.commands import generate, predict
from tests.support.outside import random_transformers_model
from tests.support.runs import invoke
from tests.support.sources import chat_tokenizer

TEXTS = ["Good, I think", "x", "A much longer text, " * 9, "bad", "?!"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A folder, and what transformers says of each text."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=259, **sizes, id2label=dict(enumerate("abc")), initializer_range=1.0)
    (model := transformers.BertForSequenceClassification(config).eval()).save_pretrained(
        folder := tmp_path_factory.mktemp("bert")
    )
    chat_tokenizer(folder)
    return folder, transformers.pipeline("text-classification", model, tokenizer=str(folder))(TEXTS)


FILES = {
    "lines.txt": "\ufeff" + "\r\n\r\n".join(TEXTS),
    "labelled.txt": "".join(f"{text}\t{'ab'[n % 2]}\n" for n, text in enumerate(TEXTS)),
    "a.csv": "My reviews;\nID;Review\n" + "".join(f"{n};{text}\n;\n" for n, text in enumerate(TEXTS)),
    "a.jsonl": "".join(json.dumps({"text": text, "label": 7}) + "\n" for text in TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_classifier_gives_transformers_labels_in_the_files_order(classifier, name, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "_WINDOW", 3)
    (folder, expected), file = classifier, tmp_path / name
    file.write_text(FILES[name], newline="")
    found = [json.loads(line) for line in invoke("predict", folder, file, "train.device=cpu").splitlines()]
    assert found == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]
    assert len({each["label"] for each in found}) > 1


def test_a_record_without_a_text_keeps_its_line_and_an_unknown_one_is_refused(classifier, tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": ""}\n{"text": "x"}\n')
    assert invoke("predict", classifier[0], file).startswith('{"label": null, "score": null}\n{"label": "')
    file.write_text('{"text": "x"}\n{"body": "x"}\n')
    with pytest.raises(ft.UserError, match=r"a\.jsonl, line 2: its columns are 'body'"):
        invoke("predict", classifier[0], file)


def test_a_classifier_whose_outputs_are_nan_names_the_record_and_gives_no_label(classifier, tmp_path):
    model = transformers.BertForSequenceClassification.from_pretrained(classifier[0])
    model.bert.encoder.layer[0].intermediate.dense.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    chat_tokenizer(tmp_path)
    file = tmp_path / "texts.txt"
    file.write_text("Good\n")
    assert '"label": "' in invoke("predict", tmp_path, file)
    with pytest.raises(RuntimeError, match=r"texts\.txt, line 1 are not finite.*overflow fp16"):
        invoke("predict", tmp_path, file, "train.precision=fp16")


def test_generate_takes_a_precision(tmp_path):
    model = random_transformers_model("llama2")
    model.resize_token_embeddings(259, mean_resizing=False)
    for weight in model.model.layers[0].mlp.parameters():
        weight.data *= 1e4
    model.save_pretrained(tmp_path)
    chat_tokenizer(tmp_path)
    command = "generate", tmp_path, "--prompt", "Hi", "--max-tokens", 2, "--precision"
    invoke(*command, "fp32")
    with pytest.raises(RuntimeError, match="overflow fp16"):
        invoke(*command, "fp16")


def test_a_conversation_has_its_system_text_and_its_earlier_turns(tmp_path):
    model = random_transformers_model("llama2")
    model.resize_token_embeddings(259, mean_resizing=False)
    model.save_pretrained(tmp_path)
    tokenizer = chat_tokenizer(tmp_path)
    with mock.patch.object(generate, "stream", side_effect=generate.stream) as stream:
        invoke("generate", tmp_path, "--system", "Be brief.", "--max-tokens", 2, input="Hi\n\nWhy?\n")
    first, second = (tokenizer.decode(call.args[2][0]) for call in stream.call_args_list)
    assert first.endswith("[system]Be brief.<|eos|>\n\n[user]Hi<|eos|>\n\n[assistant]")
    assert second.startswith(first) and second.endswith("<|eos|>\n\n[user]Why?<|eos|>\n\n[assistant]")
    with pytest.raises(ft.UserError, match="--system is part of a chat"):
        invoke("generate", tmp_path, "--system", "a", "--raw")


@pytest.mark.parametrize("names", [["a.txt"], ["test.txt", "train.txt", "valid.txt"], ["valid.txt", "train.txt"]])
def test_a_folder_gives_its_test_split_or_the_nearest_thing(classifier, names, tmp_path):
    for number, name in enumerate(names):
        (tmp_path / name).write_text("\n".join(TEXTS[number:]))
    found = [json.loads(line)["label"] for line in invoke("predict", classifier[0], tmp_path).splitlines()]
    assert found == [each["label"] for each in classifier[1]]
