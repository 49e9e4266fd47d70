"""Guards against running untrusted code that a checkpoint names as its model.

A checkpoint may come from anyone, so its code is loaded only if this user has named that code too.
"""

from ftrain.core.errors import UserError
from ftrain.data.cache import cached, is_cached


def trust(name: str) -> None:
    """Records in the cache that this user has named the code `name`."""
    cached(("trusted", name), lambda folder: None)


def require_trusted(name: str, checkpoint: object, how: str = "--model FILE.py:NAME, or in a spec, model.name") -> None:
    """Raises unless this user has named the code `name`, which `checkpoint` needs."""
    if not is_cached(("trusted", name)):
        raise UserError(
            f"{checkpoint} needs the code {name}, which no spec of yours has named on this machine. If you trust "
            f"it, name it yourself: {how}."
        )
