"""Which of a dataset's files make up each split, by the rules of Hugging Face's `datasets`.

That library is not used for it, since it brings pandas, pins fsspec and pyarrow, and walks a folder dozens of times.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from posixpath import normpath
from typing import Any

from fsspec.utils import glob_translate

from ftrain.core.errors import UserError, unknown
from ftrain.data.file import suffix_of

_VALID = ("validation", "valid", "val", "dev")
SPLITS = {"train": ("train",), "valid": (*_VALID, "test"), "test": ("test", *_VALID)}
"""The names of the splits that serve each purpose, the best first."""
CARD = "README.md"

_WORDS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
_GAP = "[-._ 0-9]"
_BY_FOLDER = {split: re.compile(rf"(^|/|{_GAP})({words})({_GAP}[^/]*)?/") for split, words in _WORDS.items()}
_BY_NAME = {split: re.compile(rf"(^|/|{_GAP})({words}){_GAP}[^/]*$") for split, words in _WORDS.items()}
_SHARD = re.compile(r"data/([^/]*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_NO_DATA = {CARD, "config.json", "dataset_info.json", "dataset_infos.json", "dummy_data.zip", "dataset_dict.json"}
_HIDDEN = re.compile(r"(^|/)(\.|__[^/]*/)|~$")
# The commonest suffix decides a dataset's kind of file. In a tie, the first one here wins.
_KINDS = {
    **dict.fromkeys((".bin", ".idx"), "tokens"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    **dict.fromkeys((".jsonl", ".json"), "json"),
    ".csv": "table",
    ".txt": "text",
    ".tsv": "table",
    ".ndjson": "json",
}
# Markdown is read as text, but has no say in the kind, since a few such files accompany any dataset.
_ALSO = _KINDS | {".md": "text"}


def files_of_split(
    name: str, files: Sequence[str], configs: Sequence[Mapping[str, Any]], choice: Sequence[str], split: str
) -> tuple[list[str], list[str]]:
    """Returns the files to read for a split, and the files that belong to no split.

    `choice` is what the user wrote after the dataset's name: [], [split] or [config, split].
    """
    files = [file for file in files if not _HIDDEN.search(file) and file.rpartition("/")[2] not in _NO_DATA]
    config = _config(name, configs, choice[:-1])
    prefix = normpath(f"/{config.get('data_dir') or ''}/x")[1:-1].lstrip("/")
    inside = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    splits = _listed(name, inside, config["data_files"]) if config.get("data_files") else _by_their_names(inside)
    suffixes = Counter(suffix for each in splits.values() for suffix in map(suffix_of, each) if suffix in _KINDS)
    if suffixes:
        kind = _KINDS[max(_KINDS, key=suffixes.__getitem__)]
        splits = {key: [file for file in each if _ALSO.get(suffix_of(file)) == kind] for key, each in splits.items()}
    splits = {key: each for key, each in splits.items() if each}
    wanted = choice[-1:] or (*SPLITS[split], *["train"] * (split != "train" and list(splits) == ["train"]))
    if not (found := next((splits[each] for each in wanted if each in splits), None)):
        raise UserError(
            f"{name} has no split {wanted[0]!r}, but {', '.join(splits) or 'no data at all'}. For a dataset on the "
            "hub, write NAME:SPLIT. For a folder, give its files by a glob, such as FOLDER/*.jsonl."
        )
    used = {file for each in splits.values() for file in each}
    return [prefix + file for file in found], [prefix + file for file in inside if file not in used and not configs]


def _config(name: str, configs: Sequence[Mapping[str, Any]], chosen: Sequence[str]) -> Mapping[str, Any]:
    named = {config.get("config_name", "default"): config for config in configs if isinstance(config, dict)}
    if chosen and chosen[0] not in named:
        raise unknown(f"config of {name}", chosen[0], named)
    defaults = chosen or [key for key in named if key == "default" or named[key].get("default") or len(named) == 1]
    if named and not defaults:
        raise UserError(
            f"{name} has the configs {', '.join(named)}. Choose one: on the hub, as in NAME:{next(iter(named))}:train; "
            "in a folder, by a glob over its files."
        )
    return named[defaults[0]] if named else {}


def _listed(name: str, files: Sequence[str], listed: Any) -> dict[str, list[str]]:
    """Returns each split's files according to a dataset card's `data_files`, in the order of its globs."""
    if isinstance(listed, dict):
        listed = [{"split": split, "path": globs} for split, globs in listed.items()]
    splits: dict[str, list[str]] = defaultdict(list)
    for entry in (each if isinstance(each, dict) else {"split": "train", "path": each} for each in _many(listed)):
        for glob in _many(entry["path"]):
            pattern = glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", glob.removeprefix("./")))
            splits[entry["split"]] += (found := list(filter(re.compile(pattern).match, files)))
            if not found and not re.search(r"[*?[]", glob):
                raise UserError(f"The card of {name} lists {glob}, which is missing. Copy the dataset again.")
    return splits


def _by_their_names(files: Sequence[str]) -> dict[str, list[str]]:
    shards = defaultdict(list)
    for found in filter(None, map(_SHARD.fullmatch, files)):
        shards[found[1]].append(found[0])
    by_words = (
        {split: list(filter(each.search, files)) for split, each in by.items()} for by in (_BY_FOLDER, _BY_NAME)
    )
    return shards or next((splits for splits in by_words if any(splits.values())), {"train": list(files)})


def _many(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
