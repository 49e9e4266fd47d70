"""A run's folder may be copied or moved. Its spec then means that folder, and the files that went with it."""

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
    """Whether a run wrote this spec, with every default filled in."""
    sections = {name for name, field in Spec.model_fields.items() if field.default is not None} - {"out"}
    return sections <= table.keys() and isinstance(table["train"], dict) and "max_skips" in table["train"]


def movable(table: Table) -> Table:
    """For the run's own spec.toml."""
    out = table["out"]
    return table if "://" in out else _rebased({key: x for key, x in table.items() if key != "out"}, out, ".")


def at_home(file: Path, table: Table) -> tuple[Table, Path]:
    """A spec as it is meant where it lies, and the folder from which its paths count."""
    folder = Path(os.path.abspath(file.parent))
    if file.name != SPEC or not (folder / METRICS).exists() or not is_resolved(table):
        return table, folder
    home, stated, table = home_of(folder), table.get("out"), _upgraded(table)
    # An `out` that no checkpoint knows has been put there by hand.
    if stated and (known := _outs_of(folder)) and stated not in known:
        return table, home
    return _rebased(table, stated or home, home) | {"out": str(folder)}, home


def as_moved(run: Mapping[str, Any], out: str) -> Table:
    """A checkpoint's record, for a run that now lies at `out`."""
    moved = redacted(_rebased(dict(run), run.get("spec", {}).get("out", out), out))
    return moved | ({"spec": _upgraded(moved["spec"])} if "spec" in moved else {})


def _upgraded(stored: Table) -> Table:
    """Runs were once stored with these two globs for today's default. `resolve` now sorts them, to differ from that."""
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
    """That of the run in `out`, if one has saved there."""
    with suppress(OSError, ValueError):
        if (out / "checkpoints").is_dir() and is_resolved(table := tomllib.loads((out / SPEC).read_text("utf-8-sig"))):
            return table
    return None
