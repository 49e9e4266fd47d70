"""Hugging Face's config.json, to and from our configs. A setting that we cannot honour is refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.interop.accounting import Keys, unsupported
from ftrain.models import Bert, Gpt2, Llama, Transformer
from ftrain.nn import RopeScaling

Config = Mapping[str, Any]

_GPT2_NAMES = {
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "ffn": "n_inner",
    "vocab": "vocab_size",
    "context": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "tie": "tie_word_embeddings",
}
_LLAMA_NAMES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie": "tie_word_embeddings",
}
_BERT_NAMES = {
    **{ours: _LLAMA_NAMES[ours] for ours in ("layers", "width", "heads", "ffn", "vocab")},
    "context": "max_position_embeddings",
    "norm_eps": "layer_norm_eps",
    "token_types": "type_vocab_size",
}
_ROPE_NAMES = {
    "factor": "factor",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
    "context": "original_max_position_embeddings",
}

# What transformers assumes where a config is silent.
_GPT2 = {"layers": 12, "width": 768, "heads": 12, "vocab": 50257}
_BERT = {"layers": 12, "width": 768, "heads": 12, "ffn": 3072, "vocab": 30522, "context": 512}
_LLAMA = {"layers": 32, "width": 4096, "heads": 32, "ffn": 11008, "vocab": 32000, "norm_eps": 1e-6}
_QWEN = _LLAMA | {"ffn": 22016, "vocab": 151936, "kv_heads": 32}
_LLAMAS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", _LLAMA),
    "mistral": ("Mistral", _LLAMA | {"ffn": 14336, "kv_heads": 8}),
    "qwen2": ("Qwen2", _QWEN | {"qkv_bias": True}),
    "qwen3": ("Qwen3", _QWEN | {"qk_norm": True, "head_dim": 128}),
}

_HARMLESS: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "hidden_act": ("silu", "swish"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "per_layer_config": ({},),
}
_HARMLESS_IN_BERT: dict[str, tuple[object, ...]] = {
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "is_causal": (False,),
    "add_cross_attention": (False,),
    "quantization_config": (),
}
_INERT = (
    *("*drop", "*dropout*", "*_token_id", "initializer_range", "use_cache", "output_*", "return_dict", "*dtype"),
    *("_*", "*transformers_version", "summary_*", "task_specific_params", "n_ctx", "reorder_and_upcast_attn"),
    *("label2id", "problem_type", "gradient_checkpointing", "pretraining_tp", "chunk_size_feed_forward", "*.js_config"),
    *("is_encoder_decoder", "max_position_embeddings", "tie_word_embeddings"),
)
_USED = ("model_type", "architectures", "id2label", "num_labels")
_OF_LLAMAS = ("rope_theta", "rope_scaling", "rope_parameters", "layer_types", "max_window_layers", "*sliding_window")
_STALE = (*_USED, *_OF_LLAMAS, "_*", "transformers_version", "auto_map", "label2id", "problem_type", "*dtype")
_ENCODERS = ("bert", "roberta")
_CLASSIFIER = "ForSequenceClassification"


def from_hf(config: Config, source: str) -> Transformer:
    kind = config.get("model_type")
    if kind not in ("gpt2", *_LLAMAS, *_ENCODERS):
        raise UserError(f"{source} is a {kind!r} model. ftrain reads gpt2, {', '.join([*_LLAMAS, *_ENCODERS])}.")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    unread_keys(config, source)
    if kind in _LLAMAS:
        defaults, names = _LLAMAS[kind][1], _LLAMA_NAMES
    else:
        defaults, names = (_GPT2, _GPT2_NAMES) if kind == "gpt2" else (_BERT, _BERT_NAMES)
    settings: dict[str, Any] = defaults | {ours: config[theirs] for ours, theirs in names.items() if theirs in config}
    for name, value in settings.items():
        kinds = (bool,) if name in ("tie", "qkv_bias", "qk_norm") else (int, float)
        if type(value) not in kinds and not (value is None and name in ("ffn", "kv_heads", "head_dim")):
            raise UserError(f"The config of {source} gives {value!r} as the model's {name}. Mend it.")
    if any(name.endswith(_CLASSIFIER) for name in config.get("architectures") or ()):
        labels = config.get("id2label") or {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
        settings["classes"] = tuple(str(labels[number]) for number in sorted(labels, key=int))
    if kind == "gpt2":
        return Gpt2(**settings)
    if kind in _ENCODERS:
        encoder = Bert(**settings, roberta=kind == "roberta")
        return replace(encoder, context=encoder.context - encoder.first_position)
    return Llama(
        **settings,
        rope_base=float(rope.get("rope_theta") or config.get("rope_theta") or 1e4),
        rope_scaling=_scaling(rope, source),
        window=_window(config, settings["layers"], source),
    )


def unread_keys(config: Config, source: str) -> list[str]:
    """Those that transformers does not know either. It raises for one that it would follow, and we cannot."""
    kind, rope = config["model_type"], config.get("rope_scaling") or config.get("rope_parameters") or {}
    names = _GPT2_NAMES if kind == "gpt2" else _BERT_NAMES if kind in _ENCODERS else _LLAMA_NAMES
    harmless = _HARMLESS_IN_BERT if kind in _ENCODERS else _HARMLESS
    # RoBERTa's positions start after its padding's id.
    if kind == "roberta" and config.get("pad_token_id") not in (None, 1):
        raise _unsupported(source, "pad_token_id", config["pad_token_id"])
    used = [*_USED, *names.values(), *["attention_bias"] * (kind == "qwen2")]
    settings = {
        **config,
        "partial_rotary_factor": rope.get("partial_rotary_factor", config.get("partial_rotary_factor")),
    }
    return Keys(used, _INERT + _OF_LLAMAS, harmless).unknown_in(settings, f"The config of {source}")


def carried_keys(config: Config) -> dict[str, Any]:
    """Those that an export keeps as they are."""
    sizes = {*_GPT2_NAMES.values(), *_BERT_NAMES.values(), *_LLAMA_NAMES.values()}
    return {name: each for name, each in config.items() if name not in sizes and not tree.matches(name, _STALE)}


def _scaling(rope: Config, source: str) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    is_whole = all(map(rope.get, _ROPE_NAMES.values())) and rope["low_freq_factor"] < rope["high_freq_factor"]
    if kind != "llama3" or not is_whole:
        raise _unsupported(source, "rope_scaling", dict(rope))
    return RopeScaling(**{ours: rope[theirs] for ours, theirs in _ROPE_NAMES.items()})


def _window(config: Config, layers: int, source: str) -> int | None:
    window = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        return window
    if config["model_type"] == "llama" or not config.get("use_sliding_window") or window is None:
        return None
    sliding = {kind == "sliding_attention" for kind in config.get("layer_types") or []}
    sliding = sliding or {layer >= config.get("max_window_layers", 28) for layer in range(layers)}
    if len(sliding) > 1:
        raise _unsupported(source, "use_sliding_window", "true for some layers only (max_window_layers, layer_types)")
    return window if sliding.pop() else None


def _unsupported(source: str, name: str, value: object) -> UserError:
    return unsupported(f"The config of {source}", name, value)


def _task(c: Transformer, family: str, language_model: str) -> dict[str, Any]:
    if not c.classes:
        return {"architectures": [family + language_model]}
    return {
        "architectures": [family + _CLASSIFIER],
        "id2label": dict(enumerate(c.classes)),
        "label2id": {name: number for number, name in enumerate(c.classes)},
    }


def to_hf(c: Transformer, context: int, source_kind: object = None) -> dict[str, Any]:
    """`context` is the longest row that a model without learned positions was trained on."""
    if isinstance(c, Bert):
        return {
            "model_type": "roberta" if c.roberta else "bert",
            **_task(c, "Roberta" if c.roberta else "Bert", ""),
            **{theirs: getattr(c, ours) for ours, theirs in _BERT_NAMES.items()},
            "intermediate_size": c.ffn_size,
            "max_position_embeddings": c.first_position + c.context,
            "hidden_act": "gelu",
            "hidden_dropout_prob": c.dropout,
            "attention_probs_dropout_prob": 0.0,
        }
    if isinstance(c, Gpt2):
        return {
            "model_type": "gpt2",
            **_task(c, "GPT2", "LMHeadModel"),
            **{theirs: getattr(c, ours) for ours, theirs in _GPT2_NAMES.items()},
            "activation_function": "gelu_new",
            "embd_pdrop": c.dropout,
            "resid_pdrop": c.dropout,
            "attn_pdrop": 0.0,
        }
    assert isinstance(c, Llama)
    if c.qkv_bias and c.qk_norm:
        raise UserError("No Hugging Face model has both qkv_bias and qk_norm, so this one cannot be exported to it.")
    is_mistral = c.window or source_kind == "mistral"
    kind = "qwen2" if c.qkv_bias else "qwen3" if c.qk_norm else "mistral" if is_mistral else "llama"
    scaling = c.rope_scaling and {"rope_type": "llama3"} | {
        theirs: getattr(c.rope_scaling, ours) for ours, theirs in _ROPE_NAMES.items()
    }
    windowed = {"use_sliding_window": True, "max_window_layers": 0} if kind.startswith("qwen") else {}
    return {
        "model_type": kind,
        **_task(c, _LLAMAS[kind][0], "ForCausalLM"),
        **{theirs: getattr(c, ours) for ours, theirs in _LLAMA_NAMES.items()},
        "num_key_value_heads": c.kv_head_count,
        "head_dim": c.head_size,
        "intermediate_size": c.ffn_size,
        "hidden_act": "silu",
        "max_position_embeddings": max(
            context, int(c.rope_scaling.context * c.rope_scaling.factor) if c.rope_scaling else 0
        ),
        # transformers 4 reads the first two, and 5 the third.
        "rope_theta": c.rope_base,
        "rope_scaling": scaling,
        "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": c.rope_base},
        # Mistral assumes a window unless it is told of none.
        **({"sliding_window": c.window or None, **windowed} if c.window or kind == "mistral" else {}),
    }
