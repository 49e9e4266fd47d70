"""`ftrain export`."""

from pathlib import Path
from typing import Annotated

import typer
from ftrain_cli.options import Base, Code, Run

from ftrain.trainer.report.console import plain_console, printable


def command(
    run: Run,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[str, typer.Option(help="hf (Hugging Face, adapters merged), peft or llmc.")] = "hf",
    base: Base = None,
    model: Code = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. By default, one that loses nothing.")] = None,
) -> None:
    """Write weights that other tools load."""
    from ftrain.interop import exporting

    step = exporting.export(run, folder, format, base, model, dtype)
    plain_console().print(printable(f"Exported step {step} to {folder}."))
