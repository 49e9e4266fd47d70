"""`ftrain prepare`."""

from itertools import islice
from typing import Annotated

import typer
from ftrain_cli.options import Overrides, SpecFile
from rich.text import Text

from ftrain.spec.schema import Spec
from ftrain.trainer.report.console import plain_console, printable


def command(
    spec: SpecFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Print N examples, with what carries loss marked.")] = 0,
) -> None:
    """Tokenize a spec's data ahead of time."""
    from ftrain.spec.loading import load_spec

    checked = load_spec(spec, overrides or ())

    print_prepared(checked, show)


def print_prepared(spec: Spec, count: int) -> None:
    from ftrain.commands import prepare
    from ftrain.spec.datasets import Datasets
    from ftrain.spec.origin import Origin

    console, data = plain_console(), Datasets(Origin(spec))
    for line in prepare.summary(data):
        console.print(printable(line))
    for number, example in enumerate(islice(prepare.examples(data), count), 1):
        # The brackets show in a file too, where colour does not.
        parts = (
            (f"[[{printable(text)}]]", "green") if learned else (printable(text), "dim")
            for text, learned in example.parts
        )
        heading = f"class [[{printable(example.label)}]]" if example.label else "[[this]] carries loss"
        console.print(Text(f"\nExample {number}: {heading}", "bold"))
        console.print(Text.assemble(*parts))
