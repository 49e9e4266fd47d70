"""Keeps a run's stored spec valid when its folder is copied or moved: `out` and the paths inside it follow along."""

import json
import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ftrain.core.redaction import redacted
from ftrain.files.run_names import METRICS, SPEC, home_of
from ftrain.spec.schema import OptimizerSpec, Spec

if TYPE_CHECKING:
    from upath import UPath

Table = dict[str, Any]


def is_resolved(table: Table) -> bool:
    """Returns whether a run wrote this spec, which shows in that every default is filled in."""
    sections = {name for name, field in Spec.model_fields.items() if field.default is not None} - {"out"}
    return sections <= table.keys() and isinstance(table["train"], dict) and "max_skips" in table["train"]


def movable(table: Table) -> Table:
    """Returns the spec to store as a run's spec.toml: a local `out` is dropped, and paths inside it become relative."""
    out = table["out"]
    return table if "://" in out else _rebased({key: x for key, x in table.items() if key != "out"}, out, ".")


def at_home(file: Path, table: Table) -> tuple[Table, Path]:
    """Returns the spec that was read from `file`, and the folder that its relative paths start from.

    If `file` is a run's own spec.toml, `out` and the paths inside it are pointed at where the run is now.
    """
    folder = Path(os.path.abspath(file.parent))
    if file.name != SPEC or not (folder / METRICS).exists() or not is_resolved(table):
        return table, folder
    home, stated, table = home_of(folder), table.get("out"), _upgraded(table)
    # If no checkpoint records this `out`, the user has edited it in, so it stays.
    if stated and (known := _outs_of(folder)) and stated not in known:
        return table, home
    return _rebased(table, stated or home, home) | {"out": str(folder)}, home


def as_moved(run: Mapping[str, Any], out: str) -> Table:
    """Returns a checkpoint's run record, with the paths into the run's old folder pointed at `out`."""
    moved = redacted(_rebased(dict(run), run.get("spec", {}).get("out", out), out))
    return moved | ({"spec": _upgraded(moved["spec"])} if "spec" in moved else {})


def _upgraded(stored: Table) -> Table:
    """Returns a stored spec with the older form of optimizer.no_decay's default replaced by the current one.

    `resolve` sorts the globs that a user gives, so that the same two globs are never taken for that older form.
    """
    if (optimizer := stored.get("optimizer", {})).get("no_decay") != ["*norm*", "*bias"]:
        return stored
    return stored | {"optimizer": optimizer | {"no_decay": OptimizerSpec().no_decay}}


def _outs_of(folder: Path) -> set[str]:
    found = set()
    for manifest in folder.glob("checkpoints/*/manifest.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            found.add(json.loads(manifest.read_bytes())["run"]["spec"]["out"])
    return found


def _rebased(value: Any, old: object, new: object) -> Any:
    if isinstance(value, dict):
        return {key: _rebased(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_rebased(each, old, new) for each in value]
    is_inside = isinstance(value, str) and value.startswith(f"{old}/")
    return f"{new}{value.removeprefix(str(old))}" if is_inside else value


def stored_spec(out: "UPath") -> Table | None:
    """Returns the spec.toml of the run in `out`, or None if no run has saved a checkpoint there."""
    with suppress(OSError, ValueError):
        if (out / "checkpoints").is_dir() and is_resolved(table := tomllib.loads((out / SPEC).read_text("utf-8-sig"))):
            return table
    return None
