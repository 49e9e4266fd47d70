"""How labels become the numbers of a model's classes."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache


def class_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Integers by value, then names by the alphabet, so that the order of records has no part in it."""
    distinct = {label.casefold(): label for label in sorted(labels)}
    return tuple(
        distinct[name] for name in sorted(distinct, key=lambda name: (not _is_integer(name), _value(name), name))
    )


def stray_label(labels: Collection[str]) -> str | None:
    """A word among numbers is most likely a damaged cell."""
    words = [label for label in labels if not _is_integer(label)]
    return words[0] if words and len(labels) - len(words) >= 2 else None


def class_number(label: str, classes: Sequence[str]) -> int | None:
    """By name in any letter case; or, where no class is named by a number, by its number."""
    numbers, numeric = _numbers(tuple(classes))
    by_number = _is_integer(label) and not numeric and 0 <= int(label) < len(classes)
    return int(label) if by_number else numbers.get(label.casefold())


@lru_cache(maxsize=2)
def _numbers(classes: tuple[str, ...]) -> tuple[dict[str, int], bool]:
    return {name.casefold(): number for number, name in enumerate(classes)}, any(map(_is_integer, classes))


def _is_integer(label: str) -> bool:
    return label.removeprefix("-").isdecimal() and len(label) < 19


def _value(label: str) -> int:
    return int(label) if _is_integer(label) else 0
