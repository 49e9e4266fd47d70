"""Weights that ftrain trained from scratch, loaded by transformers."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import ftrain as ft
from ftrain.interop import huggingface
from ftrain.interop.exporting import export
from tests.support.outside import assert_same_logits, hub_model, imported, llmc_file, load_transformers
from tests.support.runs import run, write_spec

LLAMA = ["model.kv_heads=2", "model.rope_base=500", "model.norm_eps=0.001", "model.width=32"]
SETTINGS = {
    "gpt2": ["model.name=gpt2", "model.vocab=259"],
    "llama": [*LLAMA, "model.rope_scaling={context=32}", "model.tie=true", "mesh.tp=2"],
    "mistral": [*LLAMA, "model.window=7"],
    "qwen2": [*LLAMA, "model.qkv_bias=true", "model.window=7"],
    "qwen3": [*LLAMA, "model.qk_norm=true", "model.head_dim=12"],
}


@pytest.mark.parametrize("family", SETTINGS)
def test_transformers_gives_an_export_the_runs_logits(tmp_path, family, monkeypatch):
    out = run(write_spec(tmp_path), "run", "optimizer.lr=0.1", "train.steps=3", *SETTINGS[family])
    if family == "mistral":
        monkeypatch.setattr(huggingface, "_FILE_BYTES", 40_000)
    export(str(out), tmp_path / "hf")
    theirs = load_transformers(tmp_path / "hf")
    assert theirs.config.model_type == family
    assert_same_logits(*imported(out), theirs)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer("né ok\n")["input_ids"] == list("né ok\n".encode())
    assert tokenizer.decode(list("né ok\n".encode())) == "né ok\n" and tokenizer.eos_token_id == 257
    if family == "llama":
        config = json.loads((tmp_path / "hf" / "config.json").read_text())
        assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": config["rope_theta"]}
    if family == "gpt2":
        export(str(out), tmp_path / "llmc", "llmc")
        assert (tmp_path / "llmc" / "model.bin").read_bytes() == llmc_file(theirs)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_tuned_real_model_and_its_tokenizer_go_back_to_transformers(tmp_path, name):
    spec = write_spec(tmp_path)
    spec.write_text(f'model.weights = "{hub_model(name)}"\ndata.train = "text.txt"\ndata.seq_len = 8')
    out = run(
        spec,
        "run",
        "train={steps=1,batch=1,compile=false,device='cpu'}",
        "optimizer.name=sgd",
        "optimizer.lr=0.1",
    )
    export(str(out), tmp_path / "hf")
    assert_same_logits(*imported(out), load_transformers(tmp_path / "hf"))
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (tmp_path / "hf", name))
    assert ours("Hello,  wörld!\n")["input_ids"] == theirs("Hello,  wörld!\n")["input_ids"]
    assert ours.eos_token_id == theirs.eos_token_id


def test_an_export_replaces_nothing_and_a_refused_one_leaves_nothing(tmp_path):
    out = run(write_spec(tmp_path), "run", "train.steps=1", "train.precision=bf16-pure")
    before = sorted(tmp_path.iterdir())
    with pytest.raises(ft.UserError, match="already exists"):
        export(str(out), tmp_path)
    with pytest.raises(ft.UserError, match="only GPT-2"):
        export(str(out), tmp_path / "llmc", "llmc")
    assert sorted(tmp_path.iterdir()) == before
    export(str(out), tmp_path / "hf")
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["dtype"] == "bfloat16"
    assert torch.equal(imported(tmp_path / "hf")[1]["head"], imported(out)[1]["head"])
