"""DeepSeek-V3."""

from collections.abc import Mapping
from math import log
from typing import Any, ClassVar

from ftrain.core.errors import UserError
from ftrain.interop import rotary
from ftrain.interop.families.base import Form, Json, mlp_names, refusal, require_defaults, task_keys
from ftrain.interop.families.llama import EXPERT_NAMES, LAYER, LikeLlama
from ftrain.models import DeepSeek
from ftrain.nn.rotary import yarn_gain


class DeepSeekForm(LikeLlama, Form):
    """The Hugging Face format of DeepSeek-V3. Its layers for multi-token prediction are left out."""

    family = DeepSeek
    defaults: ClassVar = {"deepseek_v3": {**DeepSeek.presets["deepseek-v3"], "value_dim": 128}}
    keys: ClassVar = {
        **LikeLlama.keys,
        "q_latent": "q_lora_rank",
        "kv_latent": "kv_lora_rank",
        "head_dim": "qk_nope_head_dim",
        "rope_dim": "qk_rope_head_dim",
        "value_dim": "v_head_dim",
        "rope_interleave": "rope_interleave",
        "experts": "n_routed_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_ffn": "moe_intermediate_size",
        "shared_experts": "n_shared_experts",
        "expert_groups": "n_group",
        "groups_per_token": "topk_group",
        "normalize_gates": "norm_topk_prob",
        "gate_scale": "routed_scaling_factor",
    }
    other_keys = (*rotary.KEYS, "first_k_dense_replace", "num_key_value_heads", "*head_dim", "ep_size", "auto_map")
    harmless: ClassVar = {
        **LikeLlama.harmless,
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }
    block: ClassVar = {
        **LAYER,
        "self_attn.kv_a_proj_with_mqa.weight": "attn.kv_down",
        "self_attn.kv_a_layernorm.weight": "attn.kv_norm",
        "self_attn.kv_b_proj.weight": "attn.kv",
        **EXPERT_NAMES,
        "mlp.gate.e_score_correction_bias": "mlp.router_bias",
        **mlp_names("mlp.shared_experts", "mlp.shared"),
    }

    def read(self, settings: dict[str, Any], config: Json, source: str) -> DeepSeek:
        if config.get("num_key_value_heads") not in (None, settings["heads"]):
            raise refusal(source, "num_key_value_heads", config["num_key_value_heads"])
        settings |= rotary.read_rope(rope := rotary.rope_of(config), config, source, 1e4)
        settings["yarn_sharpening"] = rope.get("mscale_all_dim") or 0.0
        settings["dense_layers"] = tuple(range(min(settings["layers"], config.get("first_k_dense_replace", 3))))
        return DeepSeek(**settings)

    def write(self, c: DeepSeek, hints: Json) -> dict[str, Any]:
        dense, more = len(c.dense_layers) if c.experts else c.layers, {}
        if c.experts:
            require_defaults(c, "deepseek_v3", router="sigmoid", dense_layers=tuple(range(dense)))
            if c.bias_rate is None or not c.shared_experts:
                raise UserError(
                    "Hugging Face's deepseek_v3 always has a bias_rate and shared_experts, and this has not."
                )
        if (scaling := c.rope_scaling) and c.yarn_sharpening and scaling.factor > 1:
            gain = scaling.amplitude * yarn_gain(scaling.factor, c.yarn_sharpening)
            more = {"mscale": round(10 * (gain - 1) / log(scaling.factor), 9), "mscale_all_dim": c.yarn_sharpening}
        return {
            "model_type": "deepseek_v3",
            **task_keys(c, "DeepseekV3"),
            "num_key_value_heads": c.heads,
            "qk_nope_head_dim": c.head_size,
            "v_head_dim": c.value_size,
            "intermediate_size": c.ffn_size,
            "n_routed_experts": c.experts or c.experts_per_token,
            "moe_intermediate_size": c.expert_size,
            "first_k_dense_replace": dense,
            "num_nextn_predict_layers": 0,
            "hidden_act": "silu",
            **rotary.written_rope(c.rope_base, c.rope_scaling, hints, **more),
        }

    def layer(self, c: DeepSeek) -> Mapping[str, str]:
        if not c.q_latent:
            return self.block
        return {name: ours for name, ours in self.block.items() if not ours.startswith("attn.q")} | {
            "self_attn.q_a_proj.weight": "attn.q_down",
            "self_attn.q_a_layernorm.weight": "attn.q_norm",
            "self_attn.q_b_proj.weight": "attn.q",
        }

    def unused(self, c: DeepSeek) -> tuple[str, ...]:
        return (f"layers.{c.layers}.*",)
