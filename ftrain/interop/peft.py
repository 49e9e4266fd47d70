"""Imports and exports PEFT's LoRA adapters."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ftrain.checkpoint.reading import Stored
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.files.hub import model_file
from ftrain.files.text import read_json
from ftrain.interop.accounting import Keys
from ftrain.interop.hf_tensors import Foreign, by_full_name
from ftrain.interop.pretrained import Adapter, Pretrained
from ftrain.interop.torch_files import open_tensors
from ftrain.models import Gpt2, Transformer
from ftrain.models.adapters import ALL, Lora

CONFIG = "adapter_config.json"

_WEIGHTS, _ROOT = ("adapter_model.safetensors", "adapter_model.bin"), "base_model.model."
_CLASSES = "id2label.json"
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_ON_EMBEDDING = re.compile(r"(.+)\.lora_embedding_([AB])")
_KEYS = Keys(
    used=(
        *("r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "target_modules"),
        *("exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "ensure_weight_tying"),
    ),
    inert=(
        *("task_type", "inference_mode", "auto_mapping", "*_version", "revision", "fan_in_fan_out", "megatron_core"),
        *("qalora_group_size", "eva_config", "loftq_config", "corda_config", "runtime_config"),
    ),
    harmless={
        "peft_type": ("LORA",),
        "bias": ("none",),
        "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    },
    refuses_unknown=True,
)


def our_targets(config: Transformer, names: Iterable[str]) -> tuple[str, ...]:
    """Translates Hugging Face's module names, such as q_proj, into our LoRA targets. Other names are unchanged."""
    modules, targets = _modules(config, with_experts=True), []
    own = {path.rpartition(".")[2] for each in modules.values() for path in each.params}
    for name in names:
        named = [each for module, each in modules.items() if f".{module}".endswith(f".{name}") and name not in own]
        found = [_target(each) for each in named] or [ALL if name == "all-linear" else name]
        # One target covers all layers, unless the name picks a layer.
        targets += found if re.search(r"\d\.", name) else [re.sub(r"^blocks\.\d+\.", "", each) for each in found]
    return tuple(dict.fromkeys(targets))


def _config_under(source: str, found: Mapping[str, Callable[[], Tensor]], base: Transformer, ties: bool) -> Transformer:
    """Returns `base` as an adapter changes it, which may resize the vocabulary, untie the head or add a classifier."""
    embedding = _embedding(base)
    if f"{embedding}.weight" in found:
        base = replace(base, vocab=len(found[f"{embedding}.weight"]()))
    if not ties and any(name.startswith(("lm_head.", embedding)) for name in found):
        base = replace(base, tie=False)
    heads = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
    count = next((len(fetch()) for name, fetch in found.items() if name in heads), None)
    if count is None or count == len(base.classes or ()):
        return base
    names = read_json(file) if (file := model_file(source, _CLASSES)) else {}
    return replace(base, classes=tuple(names.get(str(number), f"LABEL_{number}") for number in range(count)))


def read_adapter(source: str, base: Transformer) -> tuple[Transformer, Adapter]:
    """Reads a PEFT adapter. Returns the config of `base` as the adapter changes it, and the adapter."""
    settings, found = read_json(model_file(source, CONFIG) or Path(source, CONFIG)), _tensors(source)
    _KEYS.unknown_in(settings, f"The adapter {source}")
    ties = bool(settings.get("ensure_weight_tying")) and base.tie and not base.is_classifier
    modules = _modules(config := _config_under(source, found, base, ties))
    if ties:
        found = {name: fetch for name, fetch in found.items() if not name.startswith("lm_head.")}
    # An embedding's factors are a linear layer's, swapped and transposed.
    for name, match in [(name, match) for name in found if (match := _ON_EMBEDDING.fullmatch(name))]:
        found[f"{match[1]}.lora_{'B' if match[2] == 'A' else 'A'}.weight"] = partial(_transposed, found.pop(name))
        modules[_embedding(config)] = by_full_name(config)[f"{_embedding(config)}.weight"]
    adapted = sorted({match[1] for name in found if (match := _FACTOR.fullmatch(name))})
    _require_chosen(source, settings, adapted)
    foreign = by_full_name(config)
    expected = {f"{module}.lora_{side}.weight" for module in adapted if module in modules for side in "AB"}
    for name in sorted(expected ^ (found.keys() - foreign.keys())):
        raise UserError(f"The adapter {source} and its base model disagree about {name}. Use the base it was made on.")
    rank, alpha = settings.get("r", 8), settings.get("lora_alpha", 8)
    if not (isinstance(rank, int) and isinstance(alpha, int | float)):
        raise UserError(f"The adapter {source} needs numbers for r and lora_alpha. Mend its {CONFIG}.")
    alpha *= rank**0.5 if settings.get("use_rslora") else 1
    targets = [_target(modules[module]) for module in adapted]
    lora = Lora(rank, alpha, settings.get("lora_dropout") or 0.0, _shortened(targets, config.layers))
    model = lora.adapt(config.build())
    factors, params = lora.factors(model.params), tree.flatten(model.params)

    def factor(name: str, path: str, parts: int, index: int) -> Tensor:
        tensor, shape = found[name](), params[path].shape
        if tensor.numel() != parts * prod(shape) or rank not in tensor.shape:
            raise UserError(f"The adapter's {name} has shape {list(tensor.shape)}. Use the base it was made on.")
        return tensor.chunk(parts)[index].reshape(shape)

    tensors = {
        path: part for name in foreign.keys() & found for path, part in foreign[name].split(name, found[name]).items()
    }
    for module in adapted:
        for index, target in enumerate(members := modules[module].params):
            a, b = factors[target]
            tensors[a] = Stored.of(params[a].shape, partial(factor, f"{module}.lora_A.weight", a, 1, 0))
            tensors[b] = Stored.of(params[b].shape, partial(factor, f"{module}.lora_B.weight", b, len(members), index))
    return config, Adapter(source, lora, lambda: tensors)


def write_adapter(folder: Path, config: Transformer, weights: Pretrained, dtype: torch.dtype) -> None:
    """Writes the LoRA adapter of `weights` in PEFT's format. Raises if there is none, or PEFT cannot express it."""
    if (adapter := weights.adapter) is None:
        raise UserError("This run has no LoRA adapter to export. Leave out --format, for the whole model.")
    lora, own, modules = adapter.lora, adapter.tensors(), _modules(config)
    factors, tensors = lora.factors(config.build().params), {}
    for path in factors.keys() - {path for each in modules.values() for path in each.params}:
        raise UserError(f"LoRA on {path} has no equal in PEFT. Leave out --format, for the merged model.")
    if config.tie and not config.is_classifier and "embed" in own:
        raise UserError("PEFT cannot hold a trained, tied embedding. Leave out --format, for the merged model.")
    adapted = {
        module: members for module, each in modules.items() if (members := [p for p in each.params if p in factors])
    }
    # If the parts of a fused module each have their own A, the As are stacked and B is block-diagonal.
    # The other modules are padded with zeros to the same rank.
    blocks = max(len({factors[path].a for path in members}) for members in adapted.values())
    for module, members in adapted.items():
        foreign, stacked = modules[module], list(dict.fromkeys(factors[path].a for path in members))
        a = torch.zeros(blocks, lora.rank, foreign.flat[1])
        b = torch.zeros(len(foreign.params), foreign.flat[0], blocks, lora.rank)
        for path in members:
            part, block = list(foreign.params).index(path), stacked.index(factors[path].a)
            a[block] = own[factors[path].a].whole().flatten(1)
            b[part, :, block] = own[factors[path].b].whole().flatten(0, -2)
        tensors[f"{module}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{module}.lora_B.weight"] = b.flatten(0, 1).flatten(1)
    named = by_full_name(config)
    saved = sorted({name.rpartition(".")[0] for name, each in named.items() if own.keys() & each.params.keys()})
    for module in set(saved) & adapted.keys():
        raise UserError(f"PEFT cannot hold both an adapter and trained weights for {module}. Export the merged model.")
    everything = {**(weights.tensors() or {}), **own} if saved else {}
    tensors |= {name: each.join(everything, dtype) for name, each in named.items() if name.rpartition(".")[0] in saved}
    content = save({_ROOT + name: x.to(dtype).contiguous() for name, x in tensors.items()}, {"format": "pt"})
    (folder / _WEIGHTS[0]).write_bytes(content)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if config.is_classifier else "CAUSAL_LM",
        "base_model_name_or_path": weights.source,
        "r": blocks * lora.rank,
        "lora_alpha": blocks * lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "target_modules": _endings(list(adapted), modules),
        # PEFT wraps RoBERTa's whole head, and cannot also wrap its parts.
        "modules_to_save": sorted({re.sub(r"^classifier\..*", "classifier", name) for name in saved}) or None,
        "fan_in_fan_out": isinstance(config, Gpt2),
    }
    (folder / CONFIG).write_text(json.dumps(settings, indent=2))
    if config.classes:
        (folder / _CLASSES).write_text(json.dumps(dict(enumerate(config.classes)), indent=2))


def _tensors(source: str) -> dict[str, Callable[[], Tensor]]:
    if (file := next(filter(None, (model_file(source, name) for name in _WEIGHTS)), None)) is None:
        raise UserError(f"{source} has no {_WEIGHTS[0]}. Give the folder of a PEFT adapter.")
    # A module that was saved whole may come with its original too.
    stored = sorted(open_tensors(file).items(), key=lambda each: ".modules_to_save" in each[0])
    wrappers = re.compile(r"\.(base_layer|modules_to_save)\b")
    return {wrappers.sub("", name.removeprefix(_ROOT)): each for name, each in stored if ".original_module" not in name}


def _require_chosen(source: str, settings: Mapping[str, Any], adapted: Iterable[str]) -> None:
    """Raises if the adapter has factors for a module that its config does not target, which PEFT would ignore."""

    def is_named(module: str, key: str) -> bool:
        names = settings.get(key) or []
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return isinstance(names, list) and any(f".{module}".endswith(f".{name}") for name in names)

    layers = [layers] if isinstance(layers := settings.get("layers_to_transform"), int) else layers
    for module in adapted:
        is_in_layers = (
            not layers
            or any(f".{layer}." in module for layer in layers)
            or module in (settings.get("target_modules") or ())
        )
        if not (is_in_layers and is_named(module, "target_modules")) or is_named(module, "exclude_modules"):
            raise UserError(f"The adapter {source} has factors for {module}, which its {CONFIG} leaves out. Mend that.")


def _transposed(fetch: Callable[[], Tensor]) -> Tensor:
    return fetch().T


def _embedding(config: Transformer) -> str:
    return next(name for name, each in by_full_name(config).items() if "embed" in each.params).removesuffix(".weight")


def _modules(config: Transformer, with_experts: bool = False) -> dict[str, Foreign]:
    """Returns the model's linear modules, by their full Hugging Face names. transformers makes none of experts."""
    return {
        name.removesuffix(".weight"): each
        for name, each in by_full_name(config).items()
        if len(each.shape) == 2 and next(iter(each.params)) not in ("embed", "positions", "types")
        if with_experts or not any("expert" in param.axes for param in each.params.values())
    }


def _target(module: Foreign) -> str:
    first, *others = module.params
    return "+".join([first, *(path.rpartition(".")[2] for path in others)])


def _shortened(targets: list[str], layers: int) -> tuple[str, ...]:
    """Returns the targets, with any that every layer has listed once and without its layer's prefix."""
    ends = [re.sub(r"^blocks\.\d+\.", "", target) for target in targets]
    return tuple(
        dict.fromkeys(end if ends.count(end) == layers else full for full, end in zip(targets, ends, strict=True))
    )


def _endings(chosen: list[str], modules: Mapping[str, Foreign]) -> list[str]:
    """Returns the shortest suffix of each chosen module's name that matches only chosen modules."""
    others = [f".{module}" for module in modules.keys() - set(chosen)]

    def shortest(module: str) -> str:
        parts = module.split(".")
        ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next(end for end in ends if not any(other.endswith(f".{end}") for other in others))

    return sorted(set(map(shortest, chosen)))
