"""How `plan` looks on a terminal."""

from collections.abc import Sequence
from typing import Any

from ftrain_cli.sharding import table

from ftrain.plan.mesh import Mesh
from ftrain.trainer.report.console import plain_console

_SHOWN = 10


def print_layouts(entries: Sequence[dict[str, Any]]) -> None:
    console, measured = plain_console(), "measured_seconds" in entries[0]
    shown = table("mesh", "rows", "remat", "GiB", "step, s", "tokens/s/device", *["measured, s"] * measured)
    for entry in entries[:_SHOWN]:
        shown.add_row(
            f"{Mesh(**entry['mesh'])}{', ZeRO-1' * entry['zero1']}",
            str(entry["microbatch"]),
            entry["remat"],
            f"{entry['memory_gib']:.3g}",
            f"{entry['step_seconds']:.3g}",
            f"{entry['tokens_per_second_per_device']:,.0f}",
            *([f"{entry['measured_seconds']:.3g}"] if measured else []),
        )
    console.print(shown, soft_wrap=False)
    more = f" --json lists all {len(entries)} that fit." if len(entries) > _SHOWN else ""
    console.print(f"\nRows are a microbatch's. Memory and speed are predictions.{more}", soft_wrap=False)
    console.print(f"For the first:\n\n  {' '.join(entries[0]['overrides'])}")
