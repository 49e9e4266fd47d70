"""BERT and RoBERTa, as classifiers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ftrain.interop.families.base import HARMLESS, SIZE_KEYS, Form, Json, refusal, task_keys
from ftrain.models import Bert


def _with_biases(modules: Mapping[str, str]) -> dict[str, str]:
    ends = {True: (".weight", ".bias"), False: ("", "_bias")}
    return {
        f"{theirs}.{kind}": ours + end
        for theirs, ours in modules.items()
        for kind, end in zip(("weight", "bias"), ends[ours.endswith("norm")], strict=True)
    }


class BertForm(Form):
    """The Hugging Face format of BERT and RoBERTa."""

    family = Bert
    defaults: ClassVar = {
        name: {"layers": 12, "width": 768, "heads": 12, "ffn": 3072, "vocab": 30522, "context": 512}
        for name in ("bert", "roberta")
    }
    keys: ClassVar = SIZE_KEYS | {
        "context": "max_position_embeddings",
        "norm_eps": "layer_norm_eps",
        "token_types": "type_vocab_size",
    }
    harmless: ClassVar = HARMLESS | {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
    }
    blocks = "encoder.layer"
    block = _with_biases(
        {
            **{f"attention.self.{name}": f"attn.{name[0]}" for name in ("query", "key", "value")},
            "attention.output.dense": "attn.o",
            "attention.output.LayerNorm": "attn_norm",
            "intermediate.dense": "mlp.up",
            "output.dense": "mlp.down",
            "output.LayerNorm": "mlp_norm",
        }
    )

    def read(self, settings: dict[str, Any], config: Json, source: str) -> Bert:
        encoder = Bert(**settings, roberta=config["model_type"] == "roberta")
        # RoBERTa's positions start after its padding's id.
        if encoder.roberta and config.get("pad_token_id") not in (None, 1):
            raise refusal(source, "pad_token_id", config["pad_token_id"])
        return replace(encoder, context=encoder.context - encoder.first_position)

    def write(self, c: Bert, hints: Json) -> dict[str, Any]:
        return {
            "model_type": "roberta" if c.roberta else "bert",
            **task_keys(c, "Roberta" if c.roberta else "Bert", ""),
            **({"pad_token_id": 1} if c.roberta else {}),
            "intermediate_size": c.ffn_size,
            "max_position_embeddings": c.first_position + c.context,
            "hidden_act": "gelu",
            "hidden_dropout_prob": c.dropout,
            "attention_probs_dropout_prob": 0.0,
        }

    def prefix(self, c: Bert) -> str:
        return "roberta." if c.roberta else "bert."

    def ends(self, c: Bert) -> Mapping[str, str]:
        pool, out = ("classifier.dense", "classifier.out_proj") if c.roberta else ("pooler.dense", "classifier")
        return {
            "embeddings.word_embeddings.weight": "embed",
            "embeddings.position_embeddings.weight": "positions",
            "embeddings.token_type_embeddings.weight": "types",
            **_with_biases({"embeddings.LayerNorm": "embed_norm", pool: "head.pool", out: "head.out"}),
        }
