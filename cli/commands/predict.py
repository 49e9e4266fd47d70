"""`ftrain predict`."""

from typing import Annotated, Any

import typer
from ftrain_cli.options import Base, Code, Overrides, Weights


def command(
    run: Weights,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Records, or a text file with one on each line.")],
    overrides: Overrides = None,
    base: Base = None,
    model: Code = None,
) -> None:
    """Print a line of JSON for each record: a classifier's label and score, or a language model's completion."""
    from ftrain.launch import tasks

    def make_spec() -> tuple[Any, tasks.Task]:
        from ftrain.spec.saved import spec_for_prediction

        spec, columns = spec_for_prediction(run, overrides or (), base, model)
        return spec, tasks.Task("ftrain.commands.predict:predict", {"source": file, "known": columns}, training=False)

    tasks.run(make_spec)
