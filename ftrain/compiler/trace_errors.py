"""What goes wrong while a user's function is traced, in the user's terms."""

import random
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ftrain.compiler.gathering import CannotSplitError
from ftrain.core.errors import UserError
from ftrain.core.torch_internals import VALUE_DEPENDENT

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(_PACKAGE), "<")


@contextmanager
def explaining_errors(name: str) -> Iterator[None]:
    """Turns an error in the block into a UserError that names `name` and the user's line.

    It also raises if the block draws from Python's or numpy's random generator, since a trace would freeze the draw.
    """
    before = _generators()
    try:
        yield
    except (UserError, CannotSplitError):
        raise
    except (*VALUE_DEPENDENT, GuardOnDataDependentSymNode) as error:
        raise UserError(
            f"{name}{_place(error)} lets a tensor's values decide a Python branch or a shape (if, .item(), x[mask]), "
            "so it cannot be compiled. Use torch.where, or multiply by a mask."
        ) from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, KeyError):
            cause = f"there is no {cause} in the batch, or in the parameters that it reads"
        elif "numpy" in cause or "data pointer" in cause:
            cause = "it needs a tensor's values outside torch, so it cannot be compiled. Use torch's operators"
        raise UserError(f"{name}{_place(error)} failed: {cause.rstrip('.')}.") from error
    if _generators() != before:
        raise UserError(
            f"{name} draws from Python's or numpy's random generator. It is traced once, so every step would get "
            "the same draw. Use ft.keys with the piece's key, or put the draw in the batch."
        )


def _generators() -> tuple[object, ...]:
    state = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _place(error: Exception) -> str:
    """Returns a phrase that names the error's innermost line in the user's own code, or else in a shipped model."""
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    shipped = [frame for frame in frames if frame.filename.startswith(str(_PACKAGE / "models"))]
    return next((f", at {Path(f.filename).name}:{f.lineno} (`{f.line}`)," for f in (*own, *shipped)), "")
