"""How `prepare` looks on a terminal."""

from itertools import islice

from rich.text import Text

from ftrain.trainer import preparation
from ftrain.trainer.datasets import Datasets
from ftrain.trainer.origin import Origin
from ftrain.trainer.report import plain_console, printable
from ftrain.trainer.spec import Spec


def print_prepared(spec: Spec, count: int) -> None:
    console, data = plain_console(), Datasets(Origin(spec))
    for line in preparation.summary(data):
        console.print(printable(line))
    for number, example in enumerate(islice(preparation.examples(data), count), 1):
        # The brackets show in a file too, where colour does not.
        parts = (
            (f"[[{printable(text)}]]", "green") if learned else (printable(text), "dim")
            for text, learned in example.parts
        )
        heading = f"class [[{printable(example.label)}]]" if example.label else "[[this]] carries loss"
        console.print(Text(f"\nExample {number}: {heading}", "bold"))
        console.print(Text.assemble(*parts))
