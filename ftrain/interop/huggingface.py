"""Reads Hugging Face models from folders and hub repositories, and writes them to folders."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftrain.checkpoint.reading import Stored
from ftrain.checkpoint.tensor_files import header, raw
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.data.tokenizers import tokenizer_file
from ftrain.files.hub import model_file
from ftrain.files.text import read_json
from ftrain.generation.prompting import stated_ends
from ftrain.interop.families import form_of
from ftrain.interop.families.base import HEAD
from ftrain.interop.hf_config import carried_keys, from_hf, to_hf
from ftrain.interop.hf_tensors import by_full_name, foreign_tensors, from_foreign
from ftrain.interop.pretrained import Pretrained
from ftrain.interop.torch_files import open_tensors
from ftrain.models import Transformer

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx", ".ckpt")
_BUFFERS = ("*rotary_emb.inv_freq", "*.attn.bias", "*.attn.masked_bias", "*embeddings.position_ids")
_OTHER_HEADS = ("cls.*", "lm_head.*", "qa_outputs.*")
_HINTS = ("max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
_GENERATION = "generation_config.json"
_FILE_BYTES = 5 * 10**9


def read_huggingface(source: str) -> Pretrained:
    """Opens a model's folder or hub repository, or a lone config.json, which gives no weights."""
    alone = Path(source).is_file()
    file = Path(source) if alone else model_file(source, "config.json")
    if file is None:
        raise UserError(
            f"{source} holds no config.json, params.json, adapter or checkpoint. "
            "Check the name, or give a model's or a run's folder."
        )
    settings = read_json(file)
    config, unread = from_hf(settings, source)
    has_tokenizer = not alone and tokenizer_file(source) is not None
    hints = {name: settings[name] for name in _HINTS if name in settings}
    generation = None if alone else model_file(source, _GENERATION)
    hints |= {
        "model_type": settings["model_type"],
        "dtype": settings.get("dtype") or settings.get("torch_dtype"),
        "carried": carried_keys(settings),
        "generation": read_json(generation) if generation else None,
    }
    notes = [f"The config of {source} has keys that are not read: {', '.join(unread):.400}."] * bool(unread)
    tokenizer = source if has_tokenizer else None
    return Pretrained(config, lambda: None if alone else _tensors(source, config), tokenizer, hints, notes=notes)


def _tensors(source: str, config: Transformer) -> Mapping[str, Stored] | None:
    files = _weight_files(source)
    if not files:
        return None
    prefix = form_of(config).prefix(config)
    found: dict[str, Callable[[], Tensor]] = {
        name.removeprefix(prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): fetch
        for file in files
        for name, fetch in open_tensors(file).items()
        if not tree.matches(name, _BUFFERS) and not (config.is_encoder and tree.matches(name, _OTHER_HEADS))
    }
    found = {name: fetch for name, fetch in found.items() if not tree.matches(name, form_of(config).unused(config))}
    if getattr(config, "roberta", False):
        found = {name: fetch for name, fetch in found.items() if not name.startswith("pooler.")}
    if config.tie and HEAD in found:
        # A tied pair may be stored under either name, or both.
        head, embed = found.pop(HEAD), next(iter(foreign_tensors(replace(config, layers=1))))
        if not torch.equal(found.setdefault(embed, head)(), head()):
            raise UserError(
                f"The config of {source} ties the head to the embedding, but its weights hold two different "
                "tensors. Set tie_word_embeddings to false in its config.json."
            )
    return from_foreign(config, found, source)


def has_weights(source: str) -> bool:
    return any(model_file(source, name + end) for name in _WEIGHTS for end in ("", ".index.json"))


def _weight_files(source: str) -> list[Path]:
    def required(name: str) -> Path:
        if Path(name).name != name or (file := model_file(source, name)) is None:
            raise UserError(f"The index of {source} lists {name}, which is not in that folder. Fetch the model again.")
        return file

    for name in _WEIGHTS:
        if single := model_file(source, name):
            return [single]
        if index := model_file(source, f"{name}.index.json"):
            return [required(each) for each in sorted(set(read_json(index).get("weight_map", {}).values()))]
    # Only a folder that plainly has no weights means a fresh model; anything else would hide a mistake.
    if not Path(source).is_dir() or any(file.suffix in _WEIGHT_SUFFIXES for file in Path(source).iterdir()):
        raise UserError(
            f"Found neither {' nor '.join(_WEIGHTS)}, nor an index of them, at {source}. Fetch the whole model; "
            "or, for fresh weights, give the path of its config.json."
        )
    return []


def write_huggingface(
    folder: Path,
    config: Transformer,
    tensors: Mapping[str, Stored],
    dtype: torch.dtype,
    hints: Mapping[str, Any],
) -> None:
    """Writes a model's config and safetensors files into `folder`, holding one tensor in memory at a time."""
    settings = written = to_hf(config, hints)
    carried = hints.get("carried") or {}
    # ftrain's own dropout was a setting of the run, and the source's belongs to the model.
    settings = carried | settings | {name: each for name, each in carried.items() if "drop" in name}
    foreign = by_full_name(config)
    # A router's bias decides by small differences, and transformers too keeps it in fp32.
    dtypes = {name: torch.float32 if any(p.update for p in x.params.values()) else dtype for name, x in foreign.items()}
    sizes = {name: prod(each.shape) * dtypes[name].itemsize for name, each in foreign.items()}
    groups: list[list[str]] = [[]]
    filled = 0
    for name in foreign:
        if (filled := filled + sizes[name]) > _FILE_BYTES and groups[-1]:
            groups, filled = [*groups, []], sizes[name]
        groups[-1].append(name)
    files = {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}
    if len(groups) == 1:
        files = {_WEIGHTS[0]: groups[0]}
    else:
        weight_map = {name: file for file, group in files.items() for name in group}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / f"{_WEIGHTS[0]}.index.json").write_text(json.dumps(index, indent=2))
    for file, group in files.items():
        with (folder / file).open("wb") as out:
            out.write(header({name: (foreign[name].shape, dtypes[name]) for name in group}))
            for name in group:
                out.write(raw(foreign[name].join(tensors, dtypes[name])))
    number_format = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    special_ids = {name: written.get(name, hints.get(name)) for name in _HINTS[1:]}
    (folder / "config.json").write_text(json.dumps(settings | number_format | special_ids, indent=2))
    if not config.is_classifier:
        stated = hints.get("generation") or {name: id for name, id in special_ids.items() if id is not None}
        ends = [*dict.fromkeys([*stated_ends(stated), *stated_ends(hints)])]
        more = {"eos_token_id": ends} if ends != stated_ends(stated) else {}
        own = {name: each for name, each in (stated | more).items() if name != "_from_model_config"}
        (folder / _GENERATION).write_text(json.dumps(own, indent=2))
