"""A checkpoint may name the code of its model, and a checkpoint may come from anyone.

So that opening one runs nothing of a stranger's choosing, code is loaded only if this user has named it too.
"""

from ftrain.core.errors import UserError
from ftrain.data.cache import cached, is_cached


def trust(name: str) -> None:
    cached(("trusted", name), lambda folder: None)


def require_trusted(name: str, checkpoint: object) -> None:
    if not is_cached(("trusted", name)):
        raise UserError(
            f"{checkpoint} needs the code {name}, which no spec of yours has named on this machine. If you trust "
            "it, name it yourself: --model FILE.py:NAME, or in a spec, model.name."
        )
