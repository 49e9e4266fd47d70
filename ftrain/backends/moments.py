"""Points in a device's work, by which the host times that work and waits for it."""

from typing import Any, Protocol

import torch


class Moment(Protocol):
    """The time at which the device reaches a point in its work, which on an accelerator is later than the host."""

    def since(self, earlier: Any) -> float:
        """Returns the seconds from the moment `earlier` to this one, after waiting for the device to reach it."""


class DeviceMoment:
    """A `Moment` on an accelerator, measured by a timing event."""

    def __init__(self, device: str) -> None:
        self._event = torch.Event(device, enable_timing=True)
        self._event.record()

    def since(self, earlier: "DeviceMoment") -> float:
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1e3
