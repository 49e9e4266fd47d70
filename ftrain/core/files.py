"""Reading users' small files, and finding the files of a model that may be on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from ftrain.core.errors import Unavailable, UserError
from ftrain.core.redaction import HIDDEN

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_DATASET = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?(:[\w.-]+){0,2}")
_FILE_ENDING = re.compile(r"\.[a-z]+\d?$", re.IGNORECASE)


def not_utf8(path: object, error: UnicodeDecodeError) -> UserError:
    return UserError(f"{path} is not UTF-8 text (it holds the byte {error.object[error.start]:#x}). Save it as UTF-8.")


def read_text(path: Path, limit: int = 64 << 20) -> str:
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than {limit >> 20} MiB, the limit for such a file. Is it the right one?")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it, or fetch it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def is_hub_dataset(source: str) -> bool:
    """Written as owner/name[@revision][[:config]:split]. What could be a mistyped path is not."""
    found = _HUB_DATASET.fullmatch(source)
    return bool(found and not Path(found[1]).exists() and (found[2] or not _FILE_ENDING.search(source)))


def require_whole_url(url: str) -> None:
    if f"{HIDDEN}@" in url or f"={HIDDEN}" in url:
        raise UserError(f"{url} lacks its secret, which a run does not store. Give the whole URL on the command line.")


def model_file(source: str, name: str) -> Path | None:
    """The file `name` in the folder or hub repository `source`; None if it has no such file."""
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
        # A mirror may say no more than 404.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and (status == 404 or not unknown):
            return None
        raise Unavailable(
            f"{source} is no folder here, and the Hugging Face hub did not give its {name} "
            f"({type(error).__name__}). Check the name, your access to it, and the network."
        ) from error
