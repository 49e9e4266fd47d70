"""Converts and checks the values of a record, whatever file format they came from."""

import json
from typing import Any

import numpy as np

from ftrain.data.formats.record import Record


class Unusable(Exception):
    """Raised for a well-formed record with nothing to learn from. Its message says what it has, such as "no label"."""


def from_cell(value: Any) -> Any:
    """Parses a string as JSON, which is how a table's cell holds a list. Any other value is returned unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_text(record: Record, role: str, value: Any) -> str:
    """Returns a string or number as text. Raises, naming the record and `role`, if the value is not valid text."""
    if not isinstance(value, str | int | float):
        raise record.fault(f"its {role} is a {type(value).__name__}, not text. Mend it, or set data.columns.")
    text = str(value)
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise record.fault(f"its {role} holds half of a surrogate pair, which is no character. Mend it.") from None
    return text


def is_empty(value: Any) -> bool:
    """Returns whether a value is None, NaN, blank text, or an empty list or array."""
    if isinstance(value, str):
        return not value or value.isspace()
    return len(value) == 0 if isinstance(value, list | np.ndarray) else value is None or value != value
