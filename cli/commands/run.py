"""`ftrain run`."""

from typing import Annotated

import typer
from ftrain_cli.options import Overrides, SpecFile


def command(
    spec: SpecFile,
    overrides: Overrides = None,
    compile_only: Annotated[bool, typer.Option("--compile-only", help="Warm the compiler's cache, and exit.")] = False,
) -> None:
    """Train. Starts its own ranks, or joins those of torchrun or Slurm. Run again, it resumes."""
    from ftrain.launch import tasks
    from ftrain.spec.loading import load_spec

    task = tasks.Task("ftrain.commands.warm_cache:warm_cache") if compile_only else tasks.Task()
    tasks.run(lambda: (load_spec(spec, overrides or ()), task))
