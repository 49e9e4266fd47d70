"""Recognizes the lines of a run's logs."""

import json
from collections.abc import Mapping
from typing import Any

Line = Mapping[str, Any]
OPENING = b'{"step": '
"""How every line begins."""


def is_metrics(line: Line) -> bool:
    """Returns whether a parsed line has the form of a run's training or validation metrics."""
    is_validation = len(line) > 1 and all(name == "step" or name.startswith("valid_") for name in line)
    return isinstance(line.get("step"), int) and ("step_seconds" in line or is_validation)


def is_sample(line: Line) -> bool:
    return line.keys() == {"step", "prompt", "text"} and isinstance(line["step"], int)


def parsed(line: bytes) -> Line:
    """Returns the JSON object on a line, or an empty one if the line holds anything else."""
    try:
        return found if isinstance(found := json.loads(line), dict) else {}
    except ValueError:
        return {}
