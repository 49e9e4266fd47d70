"""Files that other tools wrote, against transformers' logits."""

import json
import os
import pickle

import pytest
import torch

import ftrain as ft
from ftrain.files.hub import model_file
from ftrain.interop.importing import open_weights
from tests.support.outside import (
    CONFIGS,
    LLAMA3_ROPE,
    assert_same_logits,
    hub_model,
    imported,
    llmc_file,
    load_transformers,
    random_transformers_model,
)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_gives_transformers_logits(name, tmp_path):
    theirs = random_transformers_model(name)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB" if name == "qwen3" else "1GB")
    assert_same_logits(*imported(tmp_path), theirs)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_weights_give_transformers_logits(name):
    assert_same_logits(*imported(hub_model(name)), load_transformers(name))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_with_a_transformers_4_config_loads(tmp_path, zipped):
    theirs = random_transformers_model("llama3")
    theirs.config.save_pretrained(tmp_path)
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(tmp_path, rope_parameters=..., rope_theta=500.0, rope_scaling=scaling)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    try:
        torch.load(tmp_path / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(ft.UserError, match=r"before torch 1\.6"):
            imported(tmp_path)
    else:
        assert_same_logits(*imported(tmp_path), theirs)


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    random_transformers_model("gpt2").config.save_pretrained(tmp_path)
    torch.save({"wte.weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ft.UserError, match="no pickled code"):
        imported(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama2", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama2", {"mlp_bias": True}, "mlp_bias"),
        ("llama2", {"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}, "longrope"),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama2", {"model_type": "gemma"}, "gemma"),
        ("llama2", {"num_hidden_layers": 1}, "no place"),
        ("llama2", {"intermediate_size": 8}, "shape"),
        ("llama2", {"tie_word_embeddings": True}, "two different"),
        ("llama2", {"hidden_size": "48"}, "config"),
        ("qwen2", {"layer_types": ["chunked_attention", "full_attention"]}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
    ],
)
def test_a_setting_that_we_would_ignore_is_refused(tmp_path, name, change, message):
    random_transformers_model(name).save_pretrained(tmp_path)
    edit_config(tmp_path, **change)
    with pytest.raises(ft.UserError, match=message):
        imported(tmp_path)


def test_a_config_alone_means_fresh_weights_but_misnamed_weights_do_not(tmp_path):
    random_transformers_model("qwen3").config.save_pretrained(tmp_path)
    assert open_weights(str(tmp_path)).config.qk_norm and open_weights(str(tmp_path)).tensors() is None
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    with pytest.raises(ft.UserError, match="Fetch the whole model"):
        open_weights(str(tmp_path)).tensors()


@pytest.mark.parametrize("embedding_dim", [0, 1], ids=["Llama 3", "Llama 2"])
def test_metas_ranks_join_and_their_rotary_pairs_move(tmp_path, embedding_dim, monkeypatch):
    rope = LLAMA3_ROPE | {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
    sizes = {"vocab_size": 100, "intermediate_size": 176, "rope_parameters": rope, "num_key_value_heads": 2}
    monkeypatch.setitem(CONFIGS, "meta", ("llama", CONFIGS["llama2"][1] | sizes | {"max_position_embeddings": 9000}))
    theirs = random_transformers_model("meta")
    hf = theirs.state_dict()
    tensors = {
        "tok_embeddings": (hf["model.embed_tokens.weight"], embedding_dim),
        "norm": (hf["model.norm.weight"], None),
        "output": (hf["lm_head.weight"], 0),
    }
    block = {
        **{f"attention.w{name}": (f"self_attn.{name}_proj", int(name == "o")) for name in "qkvo"},
        **{f"feed_forward.w{n}": (f"mlp.{name}_proj", int(n == 2)) for n, name in enumerate(["gate", "down", "up"], 1)},
        "attention_norm": ("input_layernorm", None),
        "ffn_norm": ("post_attention_layernorm", None),
    }
    for layer in range(2):
        for name, (source, dim) in block.items():
            x = hf[f"model.layers.{layer}.{source}.weight"]
            if name.endswith(("wq", "wk")):
                x = x[[head + i + j * 4 for head in range(0, len(x), 8) for i in range(4) for j in range(2)]]
            tensors[f"layers.{layer}.{name}"] = x, dim
    for rank in range(2):
        part = {
            f"{name}.weight": (x if dim is None else x.chunk(2, dim)[rank]).clone()
            for name, (x, dim) in tensors.items()
        }
        torch.save(part | {"rope.freqs": torch.ones(4)}, tmp_path / f"consolidated.{rank:02}.pth")
    params = {"dim": 48, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2, "vocab_size": -1, "norm_eps": 1e-3}
    params |= {"multiple_of": 16, "ffn_dim_multiplier": 1.3, "rope_theta": 5e5, "use_scaled_rope": True}
    (tmp_path / "params.json").write_text(json.dumps(params))
    assert_same_logits(*imported(tmp_path), theirs)


@pytest.mark.parametrize(("version", "dtype"), [(3, torch.float32), (5, torch.bfloat16)])
def test_an_llm_c_file_gives_transformers_logits(tmp_path, version, dtype):
    theirs = random_transformers_model("gpt2").to(dtype).float()
    (tmp_path / "model.bin").write_bytes(llmc_file(theirs, version, dtype))
    assert_same_logits(*imported(tmp_path / "model.bin"), theirs)


def test_an_unreachable_hub_is_not_taken_for_a_model_without_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ft.UserError, match="did not give its tokenizer"):
        model_file("openai-community/gpt2", "tokenizer.json")
