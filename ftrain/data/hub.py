"""Datasets on the Hugging Face hub: "owner/name", then perhaps "@revision", and ":split" or ":config:split"."""

import json
import os
import re
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ftrain.core.errors import Unavailable, UserError, unknown
from ftrain.data.cache import note
from ftrain.data.file import DataFile

SPLITS = {"train": ("train",), "valid": ("validation", "valid", "val", "dev", "test")}

_FRESH_SECONDS = 120
_DATA = re.compile(r"\.(parquet|arrow|jsonl?|ndjson|csv|tsv|txt)(\.(gz|bz2|xz|zst))?$")


def hub_files(source: str, split: str) -> list[DataFile]:
    """The hub's answer is noted. It serves the other ranks, and any start at which the hub is out of reach."""
    with note(("hub", source, split)) as answer:
        known = []
        with suppress(OSError, ValueError):
            known = [DataFile(Path(path), name) for path, name in json.loads(answer.read_text())]
        is_at_hand = bool(known) and all(each.path.exists() for each in known)
        if is_at_hand and "RANK" in os.environ and time.time() - answer.stat().st_mtime < _FRESH_SECONDS:
            return known
        try:
            known = _fetched(source, split)
        except Unavailable:
            if not is_at_hand:
                raise
        answer.write_text(json.dumps([(str(each.path), each.name) for each in known]))
        return known


def _fetched(source: str, split: str) -> list[DataFile]:
    from huggingface_hub import dataset_info, hf_hub_download

    named, *choice = source.split(":")
    name, _, revision = named.partition("@")
    try:
        info = dataset_info(name, revision=revision or None)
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
        raise Unavailable(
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
