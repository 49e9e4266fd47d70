"""A record's values, as any format has them."""

import json
from typing import Any

import numpy as np

from ftrain.data.formats.record import Record


class Unusable(Exception):
    """The record is well formed, and has nothing to learn from. It says what the record has, such as "no label"."""


def from_cell(value: Any) -> Any:
    """A table can hold a list only as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_text(record: Record, role: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise record.fault(f"its {role} is a {type(value).__name__}, not text. Mend it, or set data.columns.")
    text = str(value)
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise record.fault(f"its {role} holds half of a surrogate pair, which is no character. Mend it.") from None
    return text


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return len(value) == 0 if isinstance(value, list | np.ndarray) else value is None or value != value
