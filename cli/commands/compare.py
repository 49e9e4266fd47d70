"""`ftrain compare`."""

import fnmatch
import json
from collections.abc import Iterator
from string import ascii_uppercase
from typing import Annotated, Any

import typer
from ftrain_cli.options import AsJson
from ftrain_cli.printing import table

from ftrain.trainer.report.console import plain_console, printable
from ftrain.trainer.report.curves import OVERLAP, plot

_RESULTS = ("steps", "tokens", "final_*", "best_*", "time_to_train_seconds", "mean_*", "peak_memory_gib")


def command(runs: Annotated[list[str], typer.Argument(metavar="RUN RUN ...")], as_json: AsJson = False) -> None:
    """Show the keys in which runs differ, their results, and their curves in one plot."""
    from ftrain.commands.compare import compare

    found = compare(runs)
    if as_json:
        print(json.dumps(found, indent=2, default=str))
        return
    console, marks = plain_console(), ascii_uppercase[: len(runs)]
    for mark, run, results in zip(marks, found["runs"], found["results"], strict=True):
        console.print(printable(f"{mark}  {run}{'' if results else ' (has not ended)'}"))
    for heading, rows in (("key", found["differences"]), ("result", dict(_results(found["results"])))):
        shown = table(heading, *marks)
        for name, values in rows.items():
            shown.add_row(printable(name), *map(_cell, values))
        console.print()
        console.print(shown if rows else f"No {heading} differs." if heading == "key" else "", soft_wrap=False)
    curves = {
        mark: [(tokens[step], loss) for step, loss in each["loss"] if step in tokens]
        for mark, each in zip(marks, found["curves"], strict=True)
        for tokens in [dict(each["tokens"])]
    }
    console.print(f"\nTraining loss; {OVERLAP} is where curves meet.", *plot(curves, "tokens", rows=16), sep="\n")


def _results(results: list[dict[str, Any] | None]) -> Iterator[tuple[str, list[Any]]]:
    names = dict.fromkeys(name for each in results for name in each or ())
    for name in (name for glob in _RESULTS for name in fnmatch.filter(names, glob)):
        values = [(each or {}).get(name) for each in results]
        if any(x is not None for x in values):
            yield name, values


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.5g}"
    return "-" if value is None else printable(value if isinstance(value, str) else json.dumps(value, default=str))
