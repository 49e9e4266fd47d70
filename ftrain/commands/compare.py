"""`ftrain compare`: how some runs differ, and what came of each. It reads no checkpoint, and imports no torch."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from upath import UPath

from ftrain.core.errors import UserError
from ftrain.core.redaction import redacted
from ftrain.files.run_names import METRICS, RESULTS, SPEC
from ftrain.trainer.report.lines import is_metrics, parsed

MOST_RUNS = 26


def compare(runs: Sequence[str]) -> dict[str, Any]:
    """Returns the runs' names; and, with one entry for each run, the keys that differ, the results and the curves."""
    if not 2 <= len(runs) <= MOST_RUNS:
        raise UserError(f"compare takes 2 to {MOST_RUNS} run folders, and was given {len(runs)}.")
    specs, results, lines = zip(*map(_read, runs), strict=True)
    keys = [key for key in dict.fromkeys(key for spec in specs for key in spec) if key != "out"]
    values = {key: [spec.get(key) for spec in specs] for key in keys}
    return {
        "runs": redacted(list(runs)),
        "differences": {key: each for key, each in values.items() if each.count(each[0]) < len(each)},
        "results": results,
        "curves": [
            {
                name: [[line["step"], line[name]] for line in own if line.get(name) is not None]
                for name in ("loss", "valid_loss", "tokens")
            }
            for own in lines
        ],
    }


def _read(run: str) -> tuple[dict[str, Any], Mapping[str, Any] | None, list[Mapping[str, Any]]]:
    """Returns a run's spec by dotted keys, its results if it has ended, and its metrics."""
    folder = UPath(run)
    if not ((folder / SPEC).is_file() and (folder / METRICS).is_file()):
        raise UserError(f"{run} has no {SPEC} and {METRICS}. Give the folder of a run, which is its `out`.")
    try:
        spec = tomllib.loads((folder / SPEC).read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{folder / SPEC} is not valid TOML in UTF-8: {error}. Mend it.") from None
    results = parsed((folder / RESULTS).read_bytes()) if (folder / RESULTS).exists() else None
    lines = list(filter(is_metrics, map(parsed, (folder / METRICS).read_bytes().splitlines())))
    return dict(_dotted(spec)), results, lines


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(prefix + key, value)]
