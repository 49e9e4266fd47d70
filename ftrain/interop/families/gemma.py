"""Gemma 3's text model."""

from typing import Any, ClassVar

from ftrain.interop import rotary
from ftrain.interop.families.base import Form, Json, global_layers, layer_types, refusal, task_keys
from ftrain.interop.families.llama import LAYER, LikeLlama, LlamaForm
from ftrain.models import Gemma

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


class GemmaForm(LikeLlama, Form):
    """The Hugging Face format of Gemma 3 without its vision tower."""

    family = Gemma
    defaults: ClassVar = {
        "gemma3_text": dict(layers=26, width=2304, heads=8, kv_heads=4, head_dim=256, ffn=9216, vocab=262208)
        | dict(window=4096, query_size=256)
    }
    keys: ClassVar = LlamaForm.keys | {
        "window": "sliding_window",
        "query_size": "query_pre_attn_scalar",
        "logit_cap": "final_logit_softcapping",
    }
    other_keys = (*rotary.KEYS, "rope_local_base_freq", "layer_types", "sliding_window_pattern")
    harmless: ClassVar = {
        **LikeLlama.harmless,
        **dict.fromkeys(("hidden_activation", "hidden_act"), ("gelu_pytorch_tanh",)),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
    }
    block: ClassVar = LAYER | {
        "post_attention_layernorm.weight": "post_attn_norm",
        "pre_feedforward_layernorm.weight": "mlp_norm",
        "post_feedforward_layernorm.weight": "post_mlp_norm",
    }

    def read(self, settings: dict[str, Any], config: Json, source: str) -> Gemma:
        tables, period = config.get("rope_parameters") or {}, config.get("sliding_window_pattern", 6)
        wide = rotary.read_rope((tables.get(_GLOBAL) or {}) | (config.get("rope_scaling") or {}), config, source, 1e6)
        local = rotary.read_rope(tables.get(_LOCAL) or {}, {}, source, config.get("rope_local_base_freq", 1e4))
        if local["rope_scaling"]:
            raise refusal(source, "rope_parameters", tables)
        spared = global_layers(config, source, range(period - 1, settings["layers"], period))
        spared = spared if settings.get("window") else ()
        return Gemma(**settings, **wide, local_rope_base=local["rope_base"], global_layers=spared)

    def write(self, c: Gemma, hints: Json) -> dict[str, Any]:
        rope = rotary.written_rope(c.rope_base, c.rope_scaling, hints)
        local = {"rope_type": "default", "rope_theta": c.local_rope_base}
        return {
            "model_type": "gemma3_text",
            **task_keys(c, "Gemma3Text" if c.classes else "Gemma3"),
            "num_key_value_heads": c.kv_head_count,
            "head_dim": c.head_size,
            "intermediate_size": c.ffn_size,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": c.query_size or c.head_size,
            # transformers wants a window even if no layer has it.
            "sliding_window": c.window or rope["max_position_embeddings"],
            "layer_types": layer_types(c),
            **rope,
            "rope_local_base_freq": c.local_rope_base,
            "rope_parameters": {_GLOBAL: rope["rope_parameters"], _LOCAL: local},
        }
