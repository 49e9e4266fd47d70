"""`ftrain plan`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from ftrain_cli.options import AsJson, Hardware, Overrides, SpecFile
from ftrain_cli.printing import assumptions, table, timing

from ftrain.trainer.report.console import plain_console, printable

_SHOWN = 10


def command(
    spec: SpecFile,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(min=1, max=1 << 20, help="By default, this machine's.")] = None,
    hardware: Hardware = "local",
    measure: Annotated[bool, typer.Option("--measure", help="Time the best few for real, here.")] = False,
    top: Annotated[int, typer.Option(min=1, help="How many --measure times.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Rank the layouts that fit, by predicted step time."""
    from ftrain.spec.loading import load_spec

    checked = load_spec(spec, overrides or ())

    from ftrain.commands.plan import rank_layouts

    with redirect_stdout(sys.stderr):
        found = rank_layouts(checked, devices, hardware, top * measure, lambda text: print(printable(text)))
    print(json.dumps(found, indent=2)) if as_json else print_layouts(found)


def print_layouts(entries: Sequence[dict[str, Any]]) -> None:
    from ftrain.plan.mesh import Mesh

    console, measured = plain_console(), "measured_seconds" in entries[0]
    shown = table("mesh", "rows", "remat", "GiB", "step, s", "MFU", "days", *["measured, s"] * measured)
    for entry in entries[:_SHOWN]:
        shown.add_row(
            f"{Mesh(**entry['mesh'])}{', ZeRO-1' * entry['zero1']}{', ZB' * (entry['schedule'] == 'zero-bubble')}",
            str(entry["microbatch"]),
            entry["remat"],
            f"{entry['memory_gib']:.3g}",
            f"{entry['step_seconds']:.3g}",
            f"{entry['mfu']:.0%}",
            f"{entry['days']:,.3g}" if entry["days"] else "",
            *([f"{entry['measured_seconds']:.3g}"] if measured else []),
        )
    console.print(shown, soft_wrap=False)
    more = f" --json lists all {len(entries)} that were examined and fit." if len(entries) > _SHOWN else ""
    console.print(
        f"\nRows are a microbatch's, and ZB is zero-bubble. Memory and speed are predictions.{more}", soft_wrap=False
    )
    console.print(*assumptions(entries[0]["assumed"]), soft_wrap=False)
    console.print(f"For the first:\n\n  {' '.join(entries[0]['overrides'])}\n")
    console.print(*timing(entries[0]), soft_wrap=False)
