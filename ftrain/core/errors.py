"""Errors whose cause is known, as opposed to faults in ftrain. Their messages hold no secret."""

from collections.abc import Iterable
from difflib import get_close_matches

from ftrain.core.redaction import redacted

_LISTED = 30


class _Explained(Exception):
    """An exception whose message has had passwords and signatures removed from its URLs."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class UserError(_Explained, ValueError):
    """An error in the user's input. Its message names the cause and the fix, and the command line exits with 2."""


class Unavailable(UserError):
    """An error for an input that may be correct but cannot be reached now, so that a retry may succeed."""


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for a name that is not among `known`. It suggests the nearest one, or lists the choices."""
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
    """The failure of a run whose gradient has stayed infinite or NaN."""


def is_incurable(error: BaseException) -> bool:
    """Returns whether a restarted run would only meet the same error again."""
    return isinstance(error, Diverged | UserError) and not isinstance(error, Unavailable)
