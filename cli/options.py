"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec.", readable=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as mesh.tp=2.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, RUN/best, or one checkpoint.")]
Weights = Annotated[str, typer.Argument(metavar="RUN", help="A run, RUN/best, or anything that model.weights takes.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
_GPUS = "t4, l4, l40s, rtx3090, rtx4090, rtx5090, a100, h100, h200, b200"
Hardware = Annotated[str, typer.Option(help=f"{_GPUS}, local, or a TOML file of figures.")]
Code = Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Where the run's model is, if it is your own.")]
Base = Annotated[str | None, typer.Option(help="Where the run's frozen weights are, if they have moved.")]
