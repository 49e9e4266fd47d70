import resource

import numpy as np
import psutil
import pytest

import ftrain as ft
from ftrain.data.formats import json_files
from ftrain.data.tokenizers import huggingface, load_tokenizer
from tests.support.outside import hub_model
from tests.support.sources import tokens, write_records


def test_thousands_of_token_files_need_few_descriptors(tmp_path):
    for number in range(2000):
        np.array([number, number], "<u2").tofile(tmp_path / f"{number:04}.bin")
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 500, usual[1]))
    try:
        assert tokens(tmp_path) == np.arange(2000).repeat(2).tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_a_record_just_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD", 100)
    assert len(tokens(write_records(tmp_path / "a.jsonl", [{"text": "a" * 88}]))) == 88
    with pytest.raises(ft.UserError, match=r"line 2.*past the limit"):
        tokens(write_records(tmp_path / "b.jsonl", [{"text": "a"}, {"text": "a" * 89}]))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"])
def test_a_long_text_is_tokenized_in_windows_as_it_is_whole(name, monkeypatch):
    words = ["naïve", "<|im_end|>", "two  spaces", "12345", "it's", "end.\nNext", "日本語", "a\n\nb", "x"]
    tokenizer, texts = (
        load_tokenizer(str(hub_model(name))),
        ["short", " ".join(np.random.default_rng(0).choice(words, 999))],
    )

    def encoded():
        return tokenizer.encode_all(texts), tokenizer.encode_whole(texts), tokenizer.locate(texts)

    whole = encoded()
    monkeypatch.setattr(huggingface, "_LONG", 100)
    np.testing.assert_equal(encoded(), whole)
