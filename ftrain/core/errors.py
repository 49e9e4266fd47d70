"""Errors whose cause is known, as opposed to faults in ftrain. Their messages hold no secret."""

from collections.abc import Iterable
from difflib import get_close_matches

from ftrain.core.redaction import redacted

_LISTED = 30


class _Explained(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class UserError(_Explained, ValueError):
    """Wrong input. The message names the cause and the mend; the command line exits with 2."""


class Unavailable(UserError):
    """The input may be right, and out of reach for now."""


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


class RunError(_Explained, RuntimeError):
    """A failure whose cause is known, such as a full disk, so that a traceback would add nothing."""


class Diverged(RunError):
    """The gradient has stayed infinite or NaN."""


def is_incurable(error: BaseException) -> bool:
    """Whether a restart would only meet it again."""
    return isinstance(error, Diverged | UserError) and not isinstance(error, Unavailable)
