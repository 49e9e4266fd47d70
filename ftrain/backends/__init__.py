"""What differs by device, behind one interface. No other folder asks which device it is on."""

from functools import cache

import torch

from ftrain.backends.base import Backend
from ftrain.backends.cpu import Cpu
from ftrain.backends.cuda import Cuda
from ftrain.core.errors import UserError

__all__ = ["Backend", "backend_for", "find_backend", "imagined_backend"]


def find_backend(name: str | Backend = "auto") -> Backend:
    """The backend that a user's `device` setting names on this machine."""
    if isinstance(name, Backend):
        return name
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no collectives, and no int64 arithmetic to rely on.
    found = accelerator.type if accelerator and accelerator.type != "mps" else "cpu"
    if name not in ("auto", "cpu", found):
        raise UserError(f'There is no {name!r} device here. Use device = "auto", which finds {found!r}.')
    return backend_for(found if name == "auto" else name)


@cache
def backend_for(device: str) -> Backend:
    """That of a kind of device which is here."""
    return Cpu() if device == "cpu" else Cuda.here() if device == "cuda" else Backend(device=device)


def imagined_backend(device: str) -> Backend:
    """That of a kind of device which need not be here, for predictions. A CUDA device is taken to be an H100."""
    return Cuda() if device == "cuda" else backend_for(device)
