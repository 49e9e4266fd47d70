"""How labels become the numbers of a model's classes."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

_NO_LABEL = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
_TRUTHS = {"false": 0, "true": 1}


def real_labels(labels: Collection[str]) -> list[str]:
    """Returns the labels without those that mean "no label", and with one spelling of each number."""
    kept = [label for label in labels if not may_mean_none(label) or (label == "-1" and "0" not in labels)]
    has_numbers = any(map(_is_integer, kept))
    numbers = [_number(label) if has_numbers else None for label in kept]
    spellings = Counter(numbers)
    is_plain = [n is None or (spellings[n] == 1 and _is_integer(label)) for label, n in zip(kept, numbers, strict=True)]
    return [*{label if plain else str(n): None for label, n, plain in zip(kept, numbers, is_plain, strict=True)}]


def may_mean_none(label: str) -> bool:
    """Returns whether a label, such as "-1" or "n/a", may stand for a missing one."""
    return label == "-1" or label.casefold() in _NO_LABEL


def class_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct labels in an order that does not depend on that of the records.

    Integers come first, by value, and then names, alphabetically.
    """
    distinct = {label.casefold(): label for label in sorted(labels)}
    return tuple(
        distinct[name] for name in sorted(distinct, key=lambda name: (not _is_integer(name), _value(name), name))
    )


def stray_label(labels: Collection[str]) -> str | None:
    """Returns a word found among two or more integer labels, which is most likely a damaged cell, or else None."""
    words = [label for label in labels if not _is_integer(label)]
    return words[0] if words and len(labels) - len(words) >= 2 else None


def class_number(label: str, classes: Sequence[str]) -> int | None:
    """Returns the index of a label in `classes`, or None if it is not among them.

    Names match in any letter case. If no class is named by a number, an integer label is taken as the index itself.
    """
    numbers, numeric = _numbers(tuple(classes))
    by_number = _is_integer(label) and not numeric and 0 <= int(label) < len(classes)
    return int(label) if by_number else numbers.get(label.casefold(), numbers.get(_number(label)))


@lru_cache(maxsize=2)
def _numbers(classes: tuple[str, ...]) -> tuple[dict[object, int], bool]:
    keys = ((key, number) for number, name in enumerate(classes) for key in (name.casefold(), _number(name)))
    return {key: number for key, number in keys if key is not None}, any(map(_is_integer, classes))


def _number(label: str) -> int | None:
    return int(label) if _is_integer(label) else _TRUTHS.get(label.casefold())


def _is_integer(label: str) -> bool:
    return label.removeprefix("-").isdecimal() and len(label) < 19


def _value(label: str) -> int:
    return int(label) if _is_integer(label) else 0
