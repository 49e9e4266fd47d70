"""GPT-2, whose matrices Hugging Face stores transposed, with queries, keys and values in one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ftrain.interop.families.base import HARMLESS, Form, Json, decoder_head, task_keys
from ftrain.models import Gpt2


class Gpt2Form(Form):
    """The Hugging Face format of GPT-2."""

    family = Gpt2
    defaults: ClassVar = {"gpt2": {"layers": 12, "width": 768, "heads": 12, "vocab": 50257}}
    keys: ClassVar = {
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "ffn": "n_inner",
        "vocab": "vocab_size",
        "context": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "tie": "tie_word_embeddings",
    }
    harmless: ClassVar = HARMLESS | {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }
    blocks = "h"
    # In the order of llm.c's file.
    block: ClassVar = {
        "ln_1.weight": "attn_norm.weight",
        "ln_1.bias": "attn_norm.bias",
        "attn.c_attn.weight": "attn.q attn.k attn.v",
        "attn.c_attn.bias": "attn.q_bias attn.k_bias attn.v_bias",
        "attn.c_proj.weight": "attn.o",
        "attn.c_proj.bias": "attn.o_bias",
        "ln_2.weight": "mlp_norm.weight",
        "ln_2.bias": "mlp_norm.bias",
        "mlp.c_fc.weight": "mlp.up",
        "mlp.c_fc.bias": "mlp.up_bias",
        "mlp.c_proj.weight": "mlp.down",
        "mlp.c_proj.bias": "mlp.down_bias",
    }

    def read(self, settings: dict[str, Any], config: Json, source: str) -> Gpt2:
        return Gpt2(**settings)

    def write(self, c: Gpt2, hints: Json) -> dict[str, Any]:
        dropout = {"embd_pdrop": c.dropout, "resid_pdrop": c.dropout, "attn_pdrop": 0.0}
        return {
            "model_type": "gpt2",
            **task_keys(c, "GPT2", "LMHeadModel"),
            "activation_function": "gelu_new",
            **dropout,
        }

    def prefix(self, c: Gpt2) -> str:
        return "transformer."

    def ends(self, c: Gpt2) -> Mapping[str, str]:
        tables = {"wte.weight": "embed", "wpe.weight": "positions"}
        return {**tables, "ln_f.weight": "norm.weight", "ln_f.bias": "norm.bias", **decoder_head(c)}

    def is_transposed(self, name: str) -> bool:
        return ".c_" in name and name.endswith("weight")
