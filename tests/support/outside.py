"""Outside truth: shared data files, and transformers' models."""

from pathlib import Path

import pytest
import torch

import ftrain as ft
from ftrain.core.outputs import outputs_of
from ftrain.interop.importing import open_weights

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"

_SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CONFIGS = {
    "gpt2": ("gpt2", {"vocab_size": 101, "n_embd": 48, "n_layer": 2, "n_head": 6, "n_positions": 50}),
    "gpt2-untied": (
        "gpt2",
        {
            "vocab_size": 101,
            "n_embd": 48,
            "n_layer": 1,
            "n_head": 3,
            "n_inner": 70,
            "tie_word_embeddings": False,
        },
    ),
    "llama2": ("llama", _SIZES | {"num_key_value_heads": 6}),
    "llama3": (
        "llama",
        _SIZES | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 12},
    ),
    "mistral": ("mistral", _SIZES | {"sliding_window": 7}),
    "qwen2": ("qwen2", _SIZES | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}),
    "qwen3": ("qwen3", _SIZES | {"head_dim": 16}),
}


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return SHARED / name


def hub_model(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")
    return name


def random_transformers_model(name):
    from transformers import AutoModelForCausalLM

    return _random(AutoModelForCausalLM, *CONFIGS[name], std=0.2)


def random_model(kind, task, **settings):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 30}
    return _random(task, kind, {"vocab_size": 259, **sizes, **settings}, std=0.3)


def _random(task, kind, settings, std):
    """No weight is 0 or 1, so that none can be left out or swapped unseen."""
    from transformers import AutoConfig

    torch.manual_seed(0)
    model = task.from_config(AutoConfig.for_model(kind, **settings)).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=std)
    return model


def load_transformers(source):
    from transformers import AutoModelForCausalLM

    model, notes = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not notes["missing_keys"]
    return model.eval()


def our_logits(model, params, tokens):
    last, batch = model.pieces[-1], {"tokens": tokens}
    outputs = outputs_of(last.fn)(last.select(params), model.apply(params, batch, stop=-1), batch, None).x
    return outputs.dense() if isinstance(outputs, ft.nn.Logits) else outputs


def imported(source, merged=True):
    weights = open_weights(str(source)).merged() if merged else open_weights(str(source))
    model, tensors = weights.config.build(), weights.tensors()
    if weights.adapter:
        model, tensors = weights.adapter.lora.adapt(model), tensors | weights.adapter.tensors()
    return model, ft.tree.map_with_path(lambda path, _: tensors[path].whole(), model.params)


@torch.no_grad()
def assert_same_logits(model, params, theirs, tolerance=1e-4):
    tokens = torch.randint(model.config.vocab, (2, 40), generator=torch.Generator().manual_seed(0))
    expected = theirs(tokens).logits
    assert (our_logits(model, params, tokens) - expected).abs().max() <= tolerance * expected.abs().max()


def llmc_file(theirs, version=3, dtype=torch.float32):
    """transformers' GPT-2 in llm.c's layout."""
    c, weights = theirs.config, theirs.transformer.state_dict()
    padding = -c.vocab_size % 128
    header = torch.zeros(256, dtype=torch.int32)
    header[:8] = torch.tensor(
        [
            20240326,
            version,
            c.n_positions,
            c.vocab_size,
            c.n_layer,
            c.n_head,
            c.n_embd,
            c.vocab_size + padding,
        ]
    )
    body = [weights["wte.weight"], torch.zeros(padding, c.n_embd), weights["wpe.weight"]]
    for module in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        body += [weights[f"h.{n}.{module}.{kind}"].t() for kind in ("weight", "bias") for n in range(c.n_layer)]
    body += [weights["ln_f.weight"], weights["ln_f.bias"]]
    return (
        header.numpy().tobytes() + torch.cat([x.flatten() for x in body]).to(dtype).view(torch.uint8).numpy().tobytes()
    )
