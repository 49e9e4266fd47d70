"""`ftrain doctor`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from ftrain_cli.options import AsJson
from ftrain_cli.printing import table

from ftrain.trainer.report.console import plain_console, printable


def command(as_json: AsJson = False) -> None:
    """Show this machine's versions, devices and compilers, and check its fast kernels."""
    with redirect_stdout(sys.stderr):
        from ftrain.backends import find_backend
        from ftrain.commands.doctor import examine

        report = examine(find_backend())
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)


def print_report(report: dict[str, Any]) -> None:
    console = plain_console()
    console.print(f"Versions: {_listed(report['versions'])}")
    for number, device in enumerate(report["devices"]):
        capability = f", capability {device['capability']}" if device["capability"] else ""
        console.print(f"Device {number}: {device['name']}, {device['memory_gib']:.1f} GiB{capability}")
    console.print(f'Precision: "auto" is {report["precision"]}')
    console.print(f"Compilers: {_listed(report['compilers'])}")
    if report["obstacle_to_compiling"]:
        console.print(report["obstacle_to_compiling"])

    kernels = table("kernel", "error", "tolerance", "used", "check", whole=("kernel",))
    for kernel in report["kernels"]:
        figures = ["" if kernel[name] is None else f"{kernel[name]:.1e}" for name in ("error", "tolerance")]
        outcome = f"{kernel['status']}: {kernel['reason']}" if kernel["reason"] else kernel["status"]
        kernels.add_row(kernel["name"], *figures, "yes" if kernel["used"] else "no", printable(outcome))
    console.print()
    console.print(kernels, soft_wrap=False)


def _listed(entries: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {entry or 'not found'}" for name, entry in entries.items()) or "none"
