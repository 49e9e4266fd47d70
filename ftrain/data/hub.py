"""Datasets on the Hugging Face hub: "owner/name", "owner/name:split" or "owner/name:config:split"."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ftrain.core.errors import UserError, unknown
from ftrain.data.file import DataFile

SPLITS = {"train": ("train",), "valid": ("validation", "valid", "val", "dev", "test")}

_DATA = re.compile(r"\.(parquet|arrow|jsonl?|ndjson|csv|tsv|txt)(\.(gz|bz2|xz|zst))?$")


def hub_files(source: str, split: str) -> list[DataFile]:
    from huggingface_hub import dataset_info, hf_hub_download

    name, *choice = source.split(":")
    try:
        info = dataset_info(name)
        names = sorted(each.rfilename for each in info.siblings or ())
        configs = (info.card_data.get("configs") if info.card_data else None) or []
        splits = _splits([each for each in names if _DATA.search(each)], configs, choice[:-1], name)
        wanted = choice[-1:] or SPLITS[split]
        if not (files := next((splits[each] for each in wanted if splits.get(each)), None)):
            raise UserError(f"{name} has no split {wanted[0]!r}. Write {name}:SPLIT with one of {sorted(splits)}.")
        paths = [hf_hub_download(name, file, repo_type="dataset", revision=info.sha) for file in files]
    except UserError:
        raise
    except Exception as error:  # The hub's client passes on those of its transport.
        raise UserError(
            f"No file matches {source}, and the Hugging Face hub gave no such dataset ({type(error).__name__}). "
            "Check the name, your access to it, and the network."
        ) from error
    return [DataFile(Path(path), f"{name}/{file}") for path, file in zip(paths, files, strict=True)]


def _splits(files: list[str], configs: list[dict[str, Any]], chosen: list[str], name: str) -> dict[str, list[str]]:
    """By the dataset's card; or without one, by the words in the files' paths."""
    named = {config.get("config_name", "default"): config for config in configs}
    if chosen and chosen[0] not in named:
        raise unknown(f"config of {name}", chosen[0], named)
    defaults = chosen or [key for key in named if key == "default" or named[key].get("default") or len(named) == 1]
    if named and not defaults:
        raise UserError(f"{name} has the configs {', '.join(named)}. Choose one: {name}:{next(iter(named))}:train.")
    config = named[defaults[0]] if named else {}
    if listed := config.get("data_files"):
        entries = [each if isinstance(each, dict) else {"split": "train", "path": each} for each in _many(listed)]
        splits: dict[str, list[str]] = {}
        for entry in entries:
            matching = (file for file in files if any(fnmatchcase(file, glob) for glob in _many(entry["path"])))
            splits.setdefault(entry["split"], []).extend(matching)
        return splits
    files = [file for file in files if file.startswith(config.get("data_dir", "")) and "dataset_info" not in file]
    words = [word for each in SPLITS.values() for word in each]
    by_word = {word: [file for file in files if word in re.split(r"[^a-z]", file.lower())] for word in words}
    return {word: found for word, found in by_word.items() if found} or {"train": files}


def _many(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
