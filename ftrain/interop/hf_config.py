"""Hugging Face's config.json, to and from our configs. A setting that we cannot honour is refused."""

from typing import Any

from ftrain.core import tree
from ftrain.interop.accounting import Keys
from ftrain.interop.families import form_named, form_of
from ftrain.interop.families.base import CLASSIFIER, Json, stated
from ftrain.models import Transformer

_INERT = (
    *("*drop", "*dropout*", "*_token_id", "initializer_range", "use_cache", "output_*", "return_dict", "*dtype"),
    *("_*", "*transformers_version", "summary_*", "task_specific_params", "n_ctx", "reorder_and_upcast_attn"),
    *("label2id", "problem_type", "gradient_checkpointing", "pretraining_tp", "chunk_size_feed_forward", "*.js_config"),
    *("is_encoder_decoder", "max_position_embeddings", "tie_word_embeddings", "cache_implementation"),
)
_USED = ("model_type", "architectures", "id2label", "num_labels")
_STALE = (*_USED, "_*", "transformers_version", "auto_map", "label2id", "problem_type", "*dtype")


def from_hf(config: Json, source: str) -> tuple[Transformer, list[str]]:
    """Reads a config.json. It also returns the keys that neither we nor transformers know."""
    form = form_named(config.get("model_type"), source)
    keys = Keys([*_USED, *form.keys.values()], [*_INERT, *form.other_keys], form.harmless)
    unread = keys.unknown_in(config, f"The config of {source}")
    given = {ours: theirs for ours, theirs in form.keys.items() if theirs in config}
    kinds = {ours: getattr(form.family, ours) for ours in given}
    settings = {**form.defaults[config["model_type"]], **stated(config, source, kinds, **given)}
    if any(name.endswith(CLASSIFIER) for name in config.get("architectures") or ()):
        labels = config.get("id2label") or {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
        settings["classes"] = tuple(str(labels[number]) for number in sorted(labels, key=int))
    return form.read(settings, config, source), unread


def carried_keys(config: Json) -> dict[str, Any]:
    """Returns the keys that an export keeps as they are."""
    form = form_named(config["model_type"], "")
    written = [*_STALE, *form.keys.values(), *form.other_keys, "max_position_embeddings", "tie_word_embeddings"]
    return {name: each for name, each in config.items() if not tree.matches(name, written)}


def to_hf(c: Transformer, hints: Json) -> dict[str, Any]:
    """Returns the keys of a config.json. `hints` describe the model's source and its longest training sequence."""
    form = form_of(c)
    return {theirs: getattr(c, ours) for ours, theirs in form.keys.items()} | form.write(c, hints)
