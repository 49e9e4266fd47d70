"""Each shipped spec for a few steps, as a user runs it. Small random models stand in for those of the hub."""

import math

import pytest

from tests.support.gpu import ON_A_CARD
from tests.support.outside import random_transformers_model
from tests.support.runs import ROOT, command, lines
from tests.support.sources import chat_tokenizer

OVERRIDES = {
    "tiny": "",
    "tiny_muon": "",
    "tiny_experts": "",
    "llama_124m_muon": "train.batch=32",
    "qwen3_30b_a3b": "model.layers=1 model.vocab=32000 mesh.ep=1 train.batch=2 checkpoint.every=0",
    "mixture": "",
    "gpt2_124m": "train.batch=32",
    "llama_7b": "train.precision=bf16-pure train.remat=selective train.batch=2 checkpoint.every=0",
    "chat": "model.weights={folder}/llama",
    "instructions_lora": "model.weights={folder}/llama",
    "preferences": "model.weights={folder}/llama data.seq_len=256",
    "classify": "model.weights={folder}/bert",
}


def write_stand_ins(folder):
    import transformers

    llama = random_transformers_model("llama2")
    llama.resize_token_embeddings(259, mean_resizing=False)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    for name, model in (
        ("llama", llama),
        ("bert", transformers.BertModel(transformers.BertConfig(vocab_size=259, **sizes))),
    ):
        chat_tokenizer(folder / name)
        model.save_pretrained(folder / name)


def test_every_shipped_spec_is_listed():
    assert set(OVERRIDES) == {file.stem for file in (ROOT / "specs").glob("*.toml")}


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *(pytest.param(name, "cuda", marks=ON_A_CARD) for name in OVERRIDES),
        *(
            pytest.param(name, "cpu", marks=pytest.mark.thorough)
            for name in ("chat", "instructions_lora", "preferences", "classify")
        ),
    ],
)
def test_a_shipped_spec_trains_without_a_warning(name, device, tmp_path):
    if "{folder}" in OVERRIDES[name]:
        write_stand_ins(tmp_path)
    out, own = tmp_path / "run", OVERRIDES[name].format(folder=tmp_path).split()
    # Saving 38 GiB would take most of the time that there is, so the largest run ends itself before it does.
    own += ["hooks.step=tests.support.runs:leave_after_six"] if name == "llama_7b" else []
    common = [f"out={out}", "train.steps=7", "eval.rows=2", "eval.max_tokens=4", f"train.device={device}"]
    done = command("run", ROOT / "specs" / f"{name}.toml", *common, *own, cwd=ROOT)
    assert done.returncode == 0 and "warn" not in done.stderr.lower() and "captured" not in done.stderr, done.stderr
    assert len(lines(out)) >= 4 and all(math.isfinite(line["loss"]) and not line["skipped"] for line in lines(out))
