"""Reads tensors from safetensors and torch files. Each fetch maps its file anew, so that no pages stay resident."""

import pickle
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ftrain.core.errors import UserError


def open_tensors(file: Path) -> dict[str, Callable[[], Tensor]]:
    """Returns a function that fetches each tensor in a file, by name. It runs no pickled code."""
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                return {name: partial(_from_safetensors, file, name) for name in list(opened.keys())}
        return {name: partial(_from_torch, file, name) for name in _load(file)}
    except pickle.UnpicklingError as error:
        is_old = "zipfile format" in str(error)
        cause = (
            "has the format before torch 1.6, which this torch reads only by running it"
            if is_old
            else "holds more than plain tensors"
        )
        raise UserError(f"{file} {cause}, and ftrain runs no pickled code. Convert it to safetensors.") from error
    except (SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise UserError(f"{file} is not a whole file of weights ({error}). Fetch it again.") from error


def _from_safetensors(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def _from_torch(file: Path, name: str) -> Tensor:
    return _load(file)[name]


def _load(file: Path) -> dict[str, Tensor]:
    if zipfile.is_zipfile(file):
        return torch.load(file, "cpu", weights_only=True, mmap=True)
    return _load_unmappable(file, file.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _load_unmappable(file: Path, version: int) -> dict[str, Tensor]:
    """Loads and caches a file in the format before torch 1.6, which can only be read whole."""
    return torch.load(file, "cpu", weights_only=True)
