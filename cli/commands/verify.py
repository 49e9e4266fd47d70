"""`ftrain verify`."""

from pathlib import Path
from typing import Annotated

import typer
from ftrain_cli.options import Overrides

from ftrain.core.errors import UserError


def command(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec, or a folder that --save wrote.")],
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1)] = 2,
    tolerance: Annotated[float | None, typer.Option(min=0, help="Of a tensor's norm; 0 compares hashes.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep each layer's statistics and hashes.")] = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="Have --save keep the values too.")] = False,
    against: Annotated[Path | None, typer.Option(metavar="DIR", help="Compare with what --save kept.")] = None,
) -> None:
    """Check the spec's layout, precision and compilation against one eager fp32 process."""
    from ftrain.launch import tasks
    from ftrain.spec.loading import load_spec

    if tensors and not save:
        raise UserError("--tensors adds to what --save keeps. Give --save DIR too.")
    if against and spec.is_dir():
        from ftrain.commands.verify.task import compare_saved

        return compare_saved(spec, against, tolerance)
    options = {"steps": steps, "tolerance": tolerance, "save": save, "tensors": tensors, "against": against}
    tasks.run(lambda: (load_spec(spec, overrides or ()), tasks.Task("ftrain.commands.verify.task:verify", options)))
