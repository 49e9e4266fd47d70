"""Llama, and the models that are settings of it: Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ftrain.core.errors import UserError
from ftrain.interop.families.base import HARMLESS, SIZE_KEYS, Form, Json, decoder_head, refusal, task_keys
from ftrain.models import Llama
from ftrain.nn import RopeScaling

_LLAMA = {"layers": 32, "width": 4096, "heads": 32, "ffn": 11008, "vocab": 32000, "norm_eps": 1e-6}
_QWEN = _LLAMA | {"ffn": 22016, "vocab": 151936, "kv_heads": 32}
_ROPE_KEYS = {
    "factor": "factor",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
    "context": "original_max_position_embeddings",
}


class LlamaForm(Form):
    """The Hugging Face format of Llama, Mistral, Qwen2 and Qwen3."""

    family = Llama
    defaults: ClassVar = {
        "llama": _LLAMA,
        "mistral": _LLAMA | {"ffn": 14336, "kv_heads": 8},
        "qwen2": _QWEN | {"qkv_bias": True},
        "qwen3": _QWEN | {"qk_norm": True, "head_dim": 128},
    }
    keys: ClassVar = SIZE_KEYS | {
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "norm_eps": "rms_norm_eps",
        "tie": "tie_word_embeddings",
    }
    other_keys = (
        "rope_theta",
        "rope_scaling",
        "rope_parameters",
        "layer_types",
        "max_window_layers",
        "*sliding_window",
    )
    harmless: ClassVar = HARMLESS | {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False, True),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
    }
    blocks = "layers"
    block: ClassVar = {
        "input_layernorm.weight": "attn_norm",
        "post_attention_layernorm.weight": "mlp_norm",
        **{f"self_attn.{name}_proj.weight": f"attn.{name}" for name in "qkvo"},
        **{f"self_attn.{name}_proj.bias": f"attn.{name}_bias" for name in "qkv"},
        **{f"self_attn.{name}_norm.weight": f"attn.{name}_norm" for name in "qk"},
        **{f"mlp.{name}_proj.weight": f"mlp.{name}" for name in ("gate", "up", "down")},
    }

    def read(self, settings: dict[str, Any], config: Json, source: str) -> Llama:
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if rope.get("partial_rotary_factor") not in (None, 1):
            raise refusal(source, "partial_rotary_factor", rope["partial_rotary_factor"])
        # Qwen2 has its biases whatever this key says.
        if config.get("attention_bias") and not settings.get("qkv_bias"):
            raise refusal(source, "attention_bias", config["attention_bias"])
        return Llama(
            **settings,
            rope_base=float(rope.get("rope_theta") or config.get("rope_theta") or 1e4),
            rope_scaling=_scaling(rope, source),
            window=_window(config, settings["layers"], source),
        )

    def write(self, c: Llama, hints: Json) -> dict[str, Any]:
        if c.qkv_bias and c.qk_norm:
            raise UserError(
                "No Hugging Face model has both qkv_bias and qk_norm, so this one cannot be exported to it."
            )
        is_mistral = c.window or hints.get("model_type") == "mistral"
        kind = "qwen2" if c.qkv_bias else "qwen3" if c.qk_norm else "mistral" if is_mistral else "llama"
        scaling = c.rope_scaling and {"rope_type": "llama3"} | {
            theirs: getattr(c.rope_scaling, ours) for ours, theirs in _ROPE_KEYS.items()
        }
        stretched = int(c.rope_scaling.context * c.rope_scaling.factor) if c.rope_scaling else 0
        windowed = {"use_sliding_window": True, "max_window_layers": 0} if kind.startswith("qwen") else {}
        return {
            "model_type": kind,
            **task_keys(c, kind.capitalize()),
            "num_key_value_heads": c.kv_head_count,
            "head_dim": c.head_size,
            "intermediate_size": c.ffn_size,
            "hidden_act": "silu",
            "max_position_embeddings": max(hints.get("max_position_embeddings", 2048), stretched),
            # transformers 4 reads the first two, and 5 the third.
            "rope_theta": c.rope_base,
            "rope_scaling": scaling,
            "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": c.rope_base},
            # Mistral assumes a sliding window unless the key is explicitly null.
            **({"sliding_window": c.window or None, **windowed} if c.window or kind == "mistral" else {}),
        }

    def prefix(self, c: Llama) -> str:
        return "model."

    def ends(self, c: Llama) -> Mapping[str, str]:
        return {"embed_tokens.weight": "embed", "norm.weight": "norm", **decoder_head(c)}


def _scaling(rope: Json, source: str) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    is_whole = all(map(rope.get, _ROPE_KEYS.values())) and rope["low_freq_factor"] < rope["high_freq_factor"]
    if kind != "llama3" or not is_whole:
        raise refusal(source, "rope_scaling", dict(rope))
    return RopeScaling(**{ours: rope[theirs] for ours, theirs in _ROPE_KEYS.items()})


def _window(config: Json, layers: int, source: str) -> int | None:
    window = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        return window
    if config["model_type"] == "llama" or not config.get("use_sliding_window") or window is None:
        return None
    sliding = {kind == "sliding_attention" for kind in config.get("layer_types") or []}
    sliding = sliding or {layer >= config.get("max_window_layers", 28) for layer in range(layers)}
    if len(sliding) > 1:
        raise refusal(source, "use_sliding_window", "true for some layers only (max_window_layers, layer_types)")
    return window if sliding.pop() else None
