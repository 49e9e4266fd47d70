"""From a source's name to its files: a file, folder, glob or URL, or a dataset on the Hugging Face hub."""

import glob
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import fsspec

from ftrain.core.errors import Unavailable, UserError
from ftrain.core.files import is_hub_dataset, read_json, require_whole_url
from ftrain.core.redaction import redacted
from ftrain.data.cache import cached
from ftrain.data.file import DataFile
from ftrain.data.hub import SPLITS, hub_files

_VERSION_KEYS = ("size", "etag", "last-modified", "lastmodified", "mtime", "updated", "digest", "blob_id")


def find_files(source: str, split: str) -> list[DataFile]:
    """In order of path, without hidden files. `split` is "train" or "valid", for a dataset that has both."""
    source = source.removeprefix("file://")
    if is_hub_dataset(source):
        return hub_files(source, split)
    remote = "://" in source
    names = _remote_names(source) if remote else _local_names(source)
    if not names:
        raise UserError(f'No file matches {source}. Give a file, a folder, a glob, a URL, "builtin" or "random".')
    fetch = _download if remote else Path
    roots = [name.removesuffix("dataset_dict.json") for name in names if name.endswith("/dataset_dict.json")]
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
    return [DataFile(fetch(name), redacted(name).partition("?")[0] if remote else name) for name in names]


def _local_names(source: str) -> list[str]:
    matches = [source] if Path(source).exists() else glob.glob(source, recursive=True)
    inside = [name for match in matches for name in glob.glob(f"{glob.escape(match)}/**", recursive=True)]
    # Megatron's two files go by either name, or by the stem that they share.
    stems = [name[:-4] for name in matches if name.endswith((".bin", ".idx"))] if matches else [source]
    pairs = [stem + end for stem in stems for end in (".bin", ".idx") if Path(f"{stem}.idx").exists()]
    return [str(path) for path in sorted({path for path in map(Path, [*matches, *inside, *pairs]) if path.is_file()})]


def _remote_names(source: str) -> list[str]:
    if urlsplit(source).scheme in ("http", "https"):
        return [source]
    store, path = _store(source)
    try:
        found = [name for match in store.glob(path) or [path] for name in store.find(match)]
    except Exception as error:  # Each store's client has errors of its own.
        raise _unreachable(source, error) from error
    stem = path.partition("*")[0]
    shown = (name for name in found if not any(p.startswith(".") for p in PurePosixPath(name[len(stem) :]).parts))
    return [store.unstrip_protocol(name) for name in sorted(set(shown), key=PurePosixPath)]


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
