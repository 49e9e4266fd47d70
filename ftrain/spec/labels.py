"""The labels of a classifier's data, as numbers of the model's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ftrain.core.errors import UserError
from ftrain.core.model import IGNORED
from ftrain.data.classes import class_number, class_order, may_mean_none, real_labels, stray_label
from ftrain.data.examples import Examples
from ftrain.data.findings import require_few


def classes_of(sources: Sequence[Examples], own: tuple[str, ...] | None) -> tuple[str, ...]:
    """Returns the model's `own` classes if the data's labels fit them, and else the data's."""
    found = {name: place for each in sources for name, place in (each.classes or {}).items()}
    labels = real_labels(found)
    if own and all(class_number(name, own) is not None for name in labels):
        return own
    if stray := stray_label(labels):
        raise UserError(
            f"{found[stray]}: the label {stray!r:.60} is no integer, as others are. Mend it, or set model.classes."
        )
    if len(classes := class_order(labels)) < 2:
        raise UserError(f"data.train has the classes {list(classes)}, and needs two or more. Check its labels.")
    return classes


@dataclass(frozen=True)
class Labels:
    """The mapping from one source's labels to the model's classes. Data without labels passes through unchanged."""

    examples: Examples
    classes: tuple[str, ...] | None

    @cached_property
    def numbers(self) -> list[int] | None:
        """The class number of each of the source's labels, or -100 for a label that means "no class"."""
        if self.examples.classes is None or self.classes is None:
            return None
        numbers = []
        for name, place in self.examples.classes.items():
            if (number := class_number(name, self.classes)) is None and not may_mean_none(name):
                known = ", ".join(self.classes[:20])
                raise UserError(
                    f"{place}: the label {name!r:.60} is not among the classes ({known}). "
                    "Mend it, or set model.classes."
                )
            numbers.append(IGNORED if number is None else number)
        return numbers

    @cached_property
    def labelled(self) -> Examples:
        """The examples whose label is a class."""
        return self.examples.without_classes(self._blank) if self._blank else self.examples

    @property
    def notes(self) -> list[str]:
        """A note for the user on how many records are left out for lack of a label, if any are."""
        places, count = list((self.examples.classes or {}).items()), len(self.examples) - len(self.labelled)
        shown = "; ".join("{!r} in {}".format(*places[number]) for number in self._blank)
        return [f"{count:,} records have no label, and are left out (first {shown})."] if self._blank else []

    def require_most(self) -> None:
        """Raises if more than a few examples have no label."""
        mend = "If that is a class, list it in model.classes; else label them"
        require_few(len(self.examples) - len(self.labelled), len(self.examples), " ".join(self.notes), mend)

    @property
    def _blank(self) -> list[int]:
        return [index for index, number in enumerate(self.numbers or ()) if number == IGNORED]
