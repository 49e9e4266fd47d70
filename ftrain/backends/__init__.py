"""What differs by device, behind one interface. No other folder asks which device it is on."""

from functools import cache
from pkgutil import resolve_name

import torch

from ftrain.backends.base import Backend
from ftrain.backends.hardware import Hardware
from ftrain.core.errors import UserError

__all__ = ["Backend", "backend_for", "find_backend", "imagined_backend"]

_BACKENDS = {
    "cpu": "ftrain.backends.cpu:Cpu",
    "cuda": "ftrain.backends.cuda:Cuda",
}
"""The backend class for each of torch's device types. Any other type gets the plain `Backend`."""


def find_backend(name: str | Backend = "auto") -> Backend:
    """Returns the backend that a user's `device` setting names on this machine."""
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
    """Returns the backend for a type of device that this machine has."""
    return resolve_name(_BACKENDS[device]).here() if device in _BACKENDS else Backend(device=device)


def imagined_backend(hardware: Hardware) -> Backend:
    """Returns the backend of a device that need not be here, for predictions."""
    return resolve_name(_BACKENDS[hardware.device]).of(hardware.capability)
