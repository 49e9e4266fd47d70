"""Llama, and the models that are settings of it: Mistral, Ministral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ftrain.core.errors import UserError
from ftrain.interop import rotary
from ftrain.interop.families.base import (
    HARMLESS,
    SIZE_KEYS,
    Form,
    Json,
    decoder_head,
    global_layers,
    layer_types,
    mlp_names,
    refusal,
    require_defaults,
    stated,
    task_keys,
)
from ftrain.models import Llama

_LLAMA = {"layers": 32, "width": 4096, "heads": 32, "ffn": 11008, "vocab": 32000, "norm_eps": 1e-6}
_MISTRAL = _LLAMA | {"ffn": 14336, "kv_heads": 8}
_QWEN = _LLAMA | {"ffn": 22016, "vocab": 151936, "kv_heads": 32}
_EXPERTS = {"experts": 8, "experts_per_token": 2, "balance": 0.001}
_MIXTRAL_KEYS = {
    "experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "balance": "router_aux_loss_coef",
}
_EXPERT_KEYS = {
    "mixtral": _MIXTRAL_KEYS,
    "qwen3_moe": _MIXTRAL_KEYS
    | {"experts": "num_experts", "expert_ffn": "moe_intermediate_size", "normalize_gates": "norm_topk_prob"},
}
_MIXTRAL_NAMES = {"block_sparse_moe.gate.weight": "mlp.router"} | {
    f"block_sparse_moe.experts.{{}}.{theirs}.weight": f"mlp.experts.{ours}"
    for theirs, ours in {"w1": "gate", "w3": "up", "w2": "down"}.items()
}

LAYER = {
    "input_layernorm.weight": "attn_norm",
    "post_attention_layernorm.weight": "mlp_norm",
    **{f"self_attn.{name}_proj.weight": f"attn.{name}" for name in "qkvo"},
    **{f"self_attn.{name}_proj.bias": f"attn.{name}_bias" for name in "qkv"},
    **{f"self_attn.{name}_norm.weight": f"attn.{name}_norm" for name in "qk"},
    **mlp_names("mlp", "mlp"),
}
EXPERT_NAMES = {"mlp.gate.weight": "mlp.router", **mlp_names("mlp.experts.{}", "mlp.experts")}


class LikeLlama:
    """What the formats of Llama's relatives share."""

    keys: ClassVar[Mapping[str, str]] = SIZE_KEYS | {"norm_eps": "rms_norm_eps", "tie": "tie_word_embeddings"}
    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = HARMLESS | {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
    }
    blocks: ClassVar = "layers"

    def prefix(self, c: Any) -> str:
        return "model."

    def ends(self, c: Any) -> Mapping[str, str]:
        return {"embed_tokens.weight": "embed", "norm.weight": "norm", **decoder_head(c)}


class LlamaForm(LikeLlama, Form):
    """The Hugging Face format of the models that are settings of Llama."""

    family = Llama
    defaults: ClassVar = {
        "llama": _LLAMA,
        "mistral": _MISTRAL,
        "ministral": _MISTRAL,
        "mixtral": _MISTRAL | _EXPERTS | {"norm_eps": 1e-5},
        "qwen2": _QWEN | {"qkv_bias": True},
        "qwen3": _QWEN | {"qk_norm": True, "head_dim": 128},
        "qwen3_moe": _QWEN
        | _EXPERTS
        | dict(layers=24, width=2048, ffn=6144, kv_heads=4, qk_norm=True)
        | dict(experts=128, experts_per_token=8, expert_ffn=768, normalize_gates=False),
    }
    keys: ClassVar = {**LikeLlama.keys, "kv_heads": "num_key_value_heads", "head_dim": "head_dim"}
    other_keys = (
        *rotary.KEYS,
        *("layer_types", "max_window_layers", "*sliding_window", "decoder_sparse_step", "mlp_only_layers"),
        *(name for keys in _EXPERT_KEYS.values() for name in keys.values()),
    )
    harmless: ClassVar = {**LikeLlama.harmless, "attention_bias": (False, True), "router_jitter_noise": (0,)}
    block: ClassVar = LAYER

    def read(self, settings: dict[str, Any], config: Json, source: str) -> Llama:
        kind, layers = config["model_type"], range(settings["layers"])
        # Qwen2 has its biases whatever this key says.
        if config.get("attention_bias") and not settings.get("qkv_bias"):
            raise refusal(source, "attention_bias", config["attention_bias"])
        if kind in _EXPERT_KEYS:
            # transformers takes either name for the number of experts.
            count = next((name for name in ("num_local_experts", "num_experts") if name in config), "")
            settings |= stated(config, source, settings, **_EXPERT_KEYS[kind] | {"experts": count})
            # With an even load, transformers' balance loss is a token's number of experts, and ours is 1.
            settings["balance"] = round(settings["balance"] * settings["experts_per_token"], 12)
            dense, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step") or 1
            settings["dense_layers"] = tuple(layer for layer in layers if layer in dense or (layer + 1) % step)
        rope = rotary.read_rope(rotary.rope_of(config), config, source, 1e6 if kind == "mixtral" else 1e4)
        return Llama(**settings, **rope, **_windows(config, source, layers))

    def write(self, c: Llama, hints: Json) -> dict[str, Any]:
        kind = _kind(c, hints)
        # Mistral assumes a sliding window unless the key is explicitly null.
        more: dict[str, Any] = {"sliding_window": c.window} if c.window or kind == "mistral" else {}
        more |= {"use_sliding_window": True, "max_window_layers": 0} if c.window and "qwen" in kind else {}
        more |= {"layer_types": layer_types(c)} if c.window and c.global_layers else {}
        more |= {theirs: getattr(c, ours) for ours, theirs in _EXPERT_KEYS.get(kind, {}).items()}
        if c.experts:
            more["router_aux_loss_coef"] = c.balance / c.experts_per_token
        if kind == "qwen3_moe":
            more |= {"moe_intermediate_size": c.expert_size, "mlp_only_layers": list(c.dense_layers)}
        return {
            "model_type": kind,
            **task_keys(c, kind.title().replace("_", "")),
            "num_key_value_heads": c.kv_head_count,
            "head_dim": c.head_size,
            "intermediate_size": c.expert_size if kind == "mixtral" else c.ffn_size,
            "hidden_act": "silu",
            **rotary.written_rope(c.rope_base, c.rope_scaling, hints),
            **more,
        }

    def layer(self, c: Llama) -> Mapping[str, str]:
        return LAYER | (EXPERT_NAMES if c.qk_norm else _MIXTRAL_NAMES)


def _kind(c: Llama, hints: Json) -> str:
    """Returns the `model_type` that has all of a model's settings, and raises if there is none."""
    if c.qkv_bias and c.qk_norm:
        raise UserError("No Hugging Face model has both qkv_bias and qk_norm, so this one cannot be exported to it.")
    if c.experts:
        kind, fixed = ("qwen3_moe", {}) if c.qk_norm else ("mixtral", {"normalize_gates": True, "dense_layers": ()})
        require_defaults(
            c, kind, **fixed, qkv_bias=False, shared_experts=0, router="softmax", expert_groups=1, gate_scale=1,
            bias_rate=None, global_layers=(),
        )  # fmt: skip
        return kind
    if c.qkv_bias or c.qk_norm:
        return "qwen2" if c.qkv_bias else "qwen3"
    if c.window and c.global_layers:
        return "ministral"
    return "mistral" if c.window or hints.get("model_type") == "mistral" else "llama"


def _windows(config: Json, source: str, layers: range) -> dict[str, Any]:
    """Returns `window` and `global_layers`. Some kinds ignore the keys of others."""
    kind = config["model_type"]
    window = config.get("sliding_window", None if kind == "mixtral" else 4096)
    spared: tuple[int, ...] = ()
    if kind == "llama" or ("qwen" in kind and not config.get("use_sliding_window")) or window is None:
        return {}
    if kind in ("qwen2", "qwen3", "ministral") or (kind == "mistral" and config.get("layer_types")):
        spared = global_layers(config, source, layers[: config.get("max_window_layers", 28)] if "qwen" in kind else ())
    return {} if len(spared) == len(layers) else {"window": window, "global_layers": spared}
