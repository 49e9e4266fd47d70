"""Datasets on the Hugging Face hub, named "owner/name" with an optional "@revision" and ":split" or ":config:split"."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from ftrain.core.errors import Unavailable, UserError
from ftrain.data.cache import note
from ftrain.data.file import DataFile
from ftrain.data.splits import files_of_split

_FRESH_SECONDS = 120


def hub_files(source: str, split: str) -> list[DataFile]:
    """Downloads a split of a hub dataset, and returns its files.

    The list of files is cached, for the other ranks and for any later start at which the hub is unreachable.
    """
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
        files, _ = files_of_split(name, names, configs, choice, split)
        paths = [hf_hub_download(name, file, repo_type="dataset", revision=info.sha) for file in files]
    except UserError:
        raise
    except Exception as error:  # The hub's client passes on those of its transport.
        raise Unavailable(
            f"No file matches {source}, and the Hugging Face hub gave no such dataset ({type(error).__name__}). "
            "Check the name, your access to it, and the network."
        ) from error
    return [DataFile(Path(path), f"{name}/{file}") for path, file in zip(paths, files, strict=True)]
