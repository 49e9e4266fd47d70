"""Checks hub names and URLs, and finds a model's files in a local folder or on the Hugging Face hub."""

import re
from pathlib import Path

from ftrain.core.errors import Unavailable, UserError
from ftrain.core.redaction import HIDDEN

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_DATASET = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?(:[\w.-]+){0,2}")
_FILE_ENDING = re.compile(r"\.[a-z]+\d?$", re.IGNORECASE)


def is_hub_dataset(source: str) -> bool:
    """Returns whether `source` has the form owner/name[@revision][[:config]:split] and cannot be a mistyped path."""
    found = _HUB_DATASET.fullmatch(source)
    return bool(found and not Path(found[1]).exists() and (found[2] or not _FILE_ENDING.search(source)))


def require_whole_url(url: str) -> None:
    """Raises if a URL's password or signature has been redacted, as it is in a stored spec."""
    if f"{HIDDEN}@" in url or f"={HIDDEN}" in url:
        raise UserError(f"{url} lacks its secret, which a run does not store. Give the whole URL on the command line.")


def model_file(source: str, name: str) -> Path | None:
    """Returns the local path of the file `name` in the folder or hub repository `source`, or None if it has none."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    if not _HUB_NAME.fullmatch(source):
        raise UserError(f"There is no folder {source}. Give a folder that exists, or a hub name like owner/model.")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(source, name))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        # A hub that cannot be reached must not pass for a model without this file, a tokenizer least of all.
        unknown = isinstance(error, errors.LocalEntryNotFoundError) and try_to_load_from_cache(source, name) is None
        # A mirror of the hub may report a missing file only by a bare 404.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and (status == 404 or not unknown):
            return None
        raise Unavailable(
            f"{source} is no folder here, and the Hugging Face hub did not give its {name} "
            f"({type(error).__name__}). Check the name, your access to it, and the network."
        ) from error
