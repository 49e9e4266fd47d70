"""Random configs of the families with experts, latent attention and local layers, in and out of transformers."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ftrain as ft
from ftrain.interop.hf_config import to_hf
from ftrain.interop.pretrained import config_from, describe
from tests.support.outside import assert_same_logits, load_transformers, random_model

KINDS = ["mixtral", "qwen3_moe", "deepseek_v3", "gemma3_text", "qwen3", "ministral"]


def random_config(kind, r):
    heads, layers, experts = r.choice([2, 4]), r.choice([2, 3]), r.choice([4, 8])
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    more = [{}, {"beta_fast": 2, "beta_slow": 0.1}, {"attention_factor": 1.5}, {"mscale": 0.7, "mscale_all_dim": 1.3}]
    rope = r.choice([{"rope_type": "default"}, {"rope_type": "linear", "factor": 3.0}, *(yarn | x for x in more)])
    rope |= {"rope_theta": r.choice([50.0, 1e4])}
    kinds = ["full_attention", *r.choices(["sliding_attention", "full_attention"], k=layers - 2), "sliding_attention"]
    local = {"sliding_window": 7, "layer_types": kinds}
    common = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "rope_parameters": rope,
        "rms_norm_eps": 1e-3,
        "intermediate_size": 28,
    }
    common |= {"max_position_embeddings": 64, "tie_word_embeddings": r.random() < 0.5, "pad_token_id": None}
    common |= {} if kind == "deepseek_v3" else {"head_dim": r.choice([8, 12]), "num_key_value_heads": r.choice([1, 2])}
    routed = {"num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": r.random() < 0.5}
    own = {
        "mixtral": {"num_local_experts": experts, "num_experts_per_tok": 3, "sliding_window": r.choice([None, 9])},
        "qwen3_moe": routed
        | {"num_experts": experts}
        | r.choice([{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}]),
        "deepseek_v3": routed
        | {"n_routed_experts": experts, "n_group": 2, "topk_group": r.choice([1, 2]), "num_key_value_heads": heads}
        | {"q_lora_rank": r.choice([None, 9]), "kv_lora_rank": 7, "qk_rope_head_dim": 8, "qk_nope_head_dim": 5}
        | {"v_head_dim": r.choice([6, 13, 15]), "first_k_dense_replace": r.choice([0, 1])}
        | {"n_shared_experts": r.choice([1, 2]), "rope_interleave": r.random() < 0.5},
        "gemma3_text": local
        | {"query_pre_attn_scalar": 20, "final_logit_softcapping": r.choice([None, 3.0])}
        | {
            "rope_parameters": {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 30}}
        },
        "qwen3": local | {"use_sliding_window": True},
        "ministral": local,
    }
    return common | own[kind]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(1, 12))])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_from_imported_weights_exports_as_transformers_own_step(tmp_path, kind, seed):
    theirs = random_model(kind, AutoModelForCausalLM, **random_config(kind, random.Random(f"{kind} {seed}")))
    for name, buffer in theirs.named_buffers():
        if "correction_bias" in name:
            buffer.normal_(std=0.2)
    theirs.save_pretrained(tmp_path / "in")
    base = ft.pretrained(tmp_path / "in")
    # transformers trains without either.
    plain = {
        name: 0.0 for name in ("balance", "bias_rate") if base.model.config.experts and getattr(base.model.config, name)
    }
    model = ft.models.configure(base.model.config, **plain).build()
    init, step = ft.compile(model, ft.optim.sgd(1.0), compile=False, device="cpu")
    assert_same_logits(model, (state := init(weights=base)).params, theirs)

    tokens = torch.randint(259, (2, 41), generator=torch.Generator().manual_seed(seed))
    expected = theirs.generate(tokens[:1, :9], max_new_tokens=4, do_sample=False, eos_token_id=None)[0, 9:]
    assert list(ft.generate(step, state, tokens[0, :9].tolist(), 4, stop=())) == expected.tolist()

    state = step(state, {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]})
    ft.export(step, state, tmp_path / "out", like=base)
    F.cross_entropy(theirs(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    ours = load_transformers(tmp_path / "out")
    # An export from a checkpoint has the config as it was stored.
    stored = config_from(json.loads(json.dumps(describe(model.config))))
    transformers.AutoConfig.for_model(**to_hf(stored, base.weights.hints))
    assert ours.config.model_type == kind
    assert_same_logits(model, state.params, ours)
    for (name, before), after in zip(theirs.named_parameters(), ours.parameters(), strict=True):
        assert (before - after - before.grad).norm() <= 1e-3 * before.grad.norm() + 1e-6, name


def test_a_model_that_hugging_face_has_no_form_for_is_refused_by_its_setting(tmp_path):
    init, step = ft.compile(ft.models.llama(layers=1, width=8, experts=2, shared_experts=1), device="cpu")
    with pytest.raises(ft.UserError, match="shared_experts = 1"):
        ft.export(step, init(), tmp_path / "out")


def test_an_imported_balance_loss_is_as_strong_as_transformers(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, intermediate_size=8, num_experts_per_tok=3, **sizes)
    (theirs := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path)
    base, ids = ft.pretrained(str(tmp_path)), torch.arange(20)[None]
    init, step = ft.compile(base.model, compile=False)
    sums = step.evaluate(init(weights=base), {"tokens": ids, "targets": ids})
    expected = config.router_aux_loss_coef * theirs(ids, output_router_logits=True).aux_loss.item()
    assert float(sums["balance_loss"] / sums["count"]) == pytest.approx(expected, rel=1e-4)


def test_deepseek_takes_the_default_lora_and_its_bias_alone_is_exported_in_fp32(tmp_path):
    settings = {"experts": 4, "shared_experts": 1, "router": "sigmoid", "bias_rate": 0.01}
    model = ft.models.preset("deepseek", layers=1, width=16, vocab=32, **settings)
    assert set(ft.models.lora(model).params["lora"]["blocks"]["0"]["attn"]) == {"q", "kv"}
    init, step = ft.compile(model, precision="bf16-pure", compile=False)
    ft.export(step, init(), tmp_path / "out")
    dtypes = {name: x.dtype for name, x in load_file(tmp_path / "out/model.safetensors").items()}
    assert dtypes.pop("model.layers.0.mlp.gate.e_score_correction_bias") == torch.float32
    assert set(dtypes.values()) == {torch.bfloat16}
