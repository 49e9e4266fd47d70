"""Libraries that only some features need."""

from importlib import import_module
from typing import Any

from ftrain.core.errors import UserError


def optional(module: str, *, extra: str, user: str) -> Any:
    """Imports and returns `module`. Raises if it is missing, saying that the feature `user` needs ftrain's `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"{user} needs {error.name or module}. Install it: pip install 'ftrain[{extra}]'.") from error
