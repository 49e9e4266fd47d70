"""The commands. Those that need torch import it late, so that help and spec errors come at once."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ftrain.core.errors import RunError, UserError
from ftrain.trainer.report import plain_console, printable

app = typer.Typer(
    help="Train models on any mesh: change the mesh, keep the run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec.", readable=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as mesh.tp=2.")]


@app.command()
def run(spec: SpecFile, overrides: Overrides = None) -> None:
    """Train. Starts its own ranks, or joins those of torchrun or Slurm. Run again, it resumes."""
    from ftrain.trainer import launch
    from ftrain.trainer.spec_file import load_spec

    launch.run(load_spec(spec, overrides or ()))


@app.command()
def inspect_sharding(
    spec: SpecFile,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(min=1, help="Plan for this many; fsdp takes the rest.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Show where each tensor and stage would go, with no ranks and no GPU."""
    from ftrain.trainer.spec_file import load_spec

    checked = load_spec(spec, overrides or ())
    from ftrain_cli.tables import print_sharding

    from ftrain.trainer.inspection import inspect

    found = inspect(checked, devices)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_sharding(found)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or one checkpoint.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[str, typer.Option(help="hf (Hugging Face) or llmc.")] = "hf",
) -> None:
    """Write weights that other tools load."""
    from ftrain.checkpoint import exporting

    plain_console().print(printable(f"Exported step {exporting.export(run, folder, format)} to {folder}."))


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="ftrain")
    except (UserError, RunError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
