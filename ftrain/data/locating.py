"""Finds the files of a source: a file, folder, glob or URL, or a dataset on the Hugging Face hub."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import fsspec
import yaml

from ftrain.core.errors import Unavailable, UserError
from ftrain.core.redaction import redacted
from ftrain.data.cache import cached
from ftrain.data.file import DataFile
from ftrain.data.hub import hub_files
from ftrain.data.splits import CARD, SPLITS, files_of_split
from ftrain.files.hub import is_hub_dataset, require_whole_url
from ftrain.files.text import read_json, read_text

_VERSION_KEYS = ("size", "etag", "last-modified", "lastmodified", "mtime", "updated", "digest", "blob_id")


class Found(NamedTuple):
    """The files that were found for a source."""

    files: list[DataFile]
    left_out: list[str]
    """The files in the source's folder that belong to no split."""

    @property
    def notes(self) -> list[str]:
        others = self.left_out
        return [f"{len(others):,} files are of no split or another format, such as {others[0]}."] if others else []


def find_files(source: str, split: str) -> Found:
    """Returns a source's files in order of path, without hidden files, downloading those that are remote.

    `split` is "train", "valid" or "test", and selects the files of a dataset that has several.
    """
    source = source.removeprefix("file://")
    if is_hub_dataset(source):
        return Found(hub_files(source, split), [])
    remote = "://" in source
    names, folder = _remote_names(source) if remote else _local_names(source)
    if not names:
        raise UserError(f'No file matches {source}. Give a file, a folder, a glob, a URL, "builtin" or "random".')
    fetch, left_out = _download if remote else Path, list[str]()
    roots = [name.removesuffix("dataset_dict.json") for name in names if name.endswith("/dataset_dict.json")]
    if folder and not roots and not any(name.endswith("/state.json") for name in names):
        inside, card = [name.removeprefix(folder) for name in names], folder + CARD
        chosen, left_out = files_of_split(source, inside, _configs(fetch(card)) if card in names else [], [], split)
        names = [folder + name for name in chosen]
    for root in roots:
        splits = read_json(fetch(f"{root}dataset_dict.json")).get("splits", [])
        if not (wanted := next((each for each in SPLITS[split] if each in splits), None)):
            raise UserError(f"{root} has the splits {', '.join(splits)}. Give the folder of the one to use.")
        names = [name for name in names if not name.startswith(root) or name.startswith(f"{root}{wanted}/")]
    for root in [name.removesuffix("dataset_info.json") for name in names if name.endswith("/dataset_info.json")]:
        if f"{root}state.json" in names:
            listed = {root + each["filename"] for each in read_json(fetch(f"{root}state.json")).get("_data_files", [])}
            for name in sorted(listed.difference(names)):
                raise UserError(f"{name} is missing, though {root}state.json lists it. Copy the dataset again.")
            names = [name for name in names if not name.startswith(root) or name in listed]
    for name in () if remote else (name for name in names if not os.path.isfile(name)):
        raise UserError(f"{name} is a link to nothing, or no file. Mend the link, or remove it.")
    files = [DataFile(fetch(name), redacted(name).partition("?")[0] if remote else name) for name in names]
    return Found(files, left_out)


def _configs(card: Path) -> list[dict[str, Any]]:
    try:
        opening = re.match(r"\s*---\s*\n(.*?)\n---", read_text(card), re.DOTALL)
        return list((yaml.safe_load(opening[1] if opening else "") or {}).get("configs") or ())
    except (yaml.YAMLError, AttributeError) as error:
        raise UserError(
            f"The YAML at the top of {card} cannot be read. Mend it, or give the files by a glob."
        ) from error


def _local_names(source: str) -> tuple[list[str], str | None]:
    """Returns the paths that `source` matches, and their common prefix if `source` is a folder."""
    matches = [source] if os.path.lexists(source) else [m for m in glob.glob(source, recursive=True) if m[-1] != "~"]
    folders = [match for match in matches if os.path.isdir(match)]
    inside = [
        name for each in folders for name in glob.glob(f"{glob.escape(each)}/**", recursive=True) if name[-1] != "~"
    ]
    # Megatron's .bin and .idx pair can be named by either file, or by the stem that they share.
    stems = [name[:-4] for name in matches if name.endswith((".bin", ".idx"))] if matches else [source]
    pairs = [stem + end for stem in stems for end in (".bin", ".idx") if os.path.exists(f"{stem}.idx")]
    names = {os.path.abspath(name) for name in (*matches, *inside, *pairs) if not os.path.isdir(name)}
    folder = os.path.join(os.path.abspath(source), "") if folders == [source] else None
    return sorted(names, key=lambda name: name.split("/")), folder


def _remote_names(source: str) -> tuple[list[str], str | None]:
    if urlsplit(source).scheme in ("http", "https"):
        return [source], None
    store, path = _store(source)
    try:
        found = [name for match in store.glob(path) or [path] for name in store.find(match)]
    except Exception as error:  # Each store's client has errors of its own.
        raise _unreachable(source, error) from error
    stem = path.partition("*")[0]
    shown = (name for name in found if not any(p.startswith(".") for p in PurePosixPath(name[len(stem) :]).parts))
    names = [store.unstrip_protocol(name) for name in sorted(set(shown), key=PurePosixPath) if name[-1] != "~"]
    folder = store.unstrip_protocol(path).rstrip("/") + "/"
    return names, folder if all(name.startswith(folder) for name in names) else None


def _download(url: str) -> Path:
    store, path = _store(url)

    def fetch(folder: Path) -> None:
        store.get_file(path, str(folder / "file"))

    try:
        facts = {key.lower(): value for key, value in store.info(path).items()}
        return cached(("download", url, [facts.get(key) for key in _VERSION_KEYS]), fetch) / "file"
    except Exception as error:
        raise _unreachable(url, error) from error


def _store(url: str) -> tuple[Any, str]:
    require_whole_url(url)
    # Without being told, fsspec's web client would ignore the proxy settings.
    options = {"client_kwargs": {"trust_env": True}} if url.startswith("http") else {}
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}. For s3://, install ftrain's extra `s3`.") from error


def _unreachable(url: str, error: Exception) -> UserError:
    cause = type(error.__cause__ or error).__name__
    shown = redacted(url).partition("?")[0]
    return Unavailable(f"Cannot fetch {shown} ({cause}). Check the address, your access and the network.")
