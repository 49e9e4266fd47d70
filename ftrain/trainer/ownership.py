"""Keeps a run from replacing files in `out` that no run wrote."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from upath import UPath

from ftrain.checkpoint import storage
from ftrain.core.errors import UserError
from ftrain.files.run_names import METRICS, RESULTS, SAMPLES, SPEC
from ftrain.spec.moving import is_resolved
from ftrain.trainer.report.lines import OPENING, is_metrics, is_sample, parsed

_HEAD = 1 << 22


def require_own(out: UPath) -> None:
    """Raises if this run would replace a file in `out` that no run wrote, or prune another run's checkpoints."""
    shapes: dict[str, Callable[[bytes], bool]] = {
        SPEC: lambda content: is_resolved(tomllib.loads(content.decode("utf-8-sig"))),
        METRICS: lambda content: any(map(is_metrics, _objects(content))),
        SAMPLES: lambda content: set(map(is_sample, _objects(content))) == {True},
        RESULTS: lambda content: "ftrain" in json.loads(content)["versions"],
    }
    for name, is_ours in shapes.items():
        if (out / name).exists() and not _has_shape(out / name, is_ours):
            raise UserError(
                f"{out / name} was not written by a run, and this run would replace it. Choose another `out`, "
                "such as a new folder."
            )
    link = Path(str(out), "checkpoints")
    is_link = storage.is_local(out) and link.is_symlink()
    if is_link and (other := link.resolve().parent) != link.parent.resolve() and (other / METRICS).exists():
        raise UserError(f"{link} is a link into the run {other}, which this run would prune. Copy it instead.")


def _has_shape(file: UPath, is_ours: Callable[[bytes], bool]) -> bool:
    try:
        with file.open("rb") as opened:
            content = opened.read(_HEAD)
        # A kill can leave a log with nothing but the start of its first line.
        return not content or (b"\n" not in content and content.startswith(OPENING)) or is_ours(content)
    except (ValueError, KeyError, TypeError, IsADirectoryError):
        return False


def _objects(content: bytes) -> list[Mapping[str, Any]]:
    return [*filter(None, map(parsed, content.splitlines()[:100]))]
