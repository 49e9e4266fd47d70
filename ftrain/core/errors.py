"""The one error that means "mend your input", as opposed to a fault in ftrain."""

from collections.abc import Iterable
from difflib import get_close_matches

_LISTED = 30


class UserError(ValueError):
    """Wrong input. The message names the cause and the mend; the command line exits with 2."""


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = sorted(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    mend = (
        f"Did you mean {nearest[0]!r}?"
        if nearest
        else f"Choose from: {', '.join(choices[:_LISTED])}{', ..' * (len(choices) > _LISTED)}."
    )
    return UserError(f"Unknown {what} {name!r}. {mend}")


class RunError(RuntimeError):
    """A failure whose cause is known, such as a full disk, so that a traceback would add nothing."""
