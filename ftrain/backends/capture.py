"""What the runtime needs of a device that can capture its work as a graph, as CUDA can."""

from collections.abc import Callable
from typing import Protocol


class CapturedGraph(Protocol):
    """Device work that has been captured so that it can be run again, such as a CUDA graph."""

    def replay(self) -> None:
        """Does the captured work again, on the same memory, with no Python in between."""


class Capturer(Protocol):
    """The maker and owner of a device's graphs, which share their scratch memory."""

    def measure(self, work: Callable[[], None]) -> int:
        """Runs `work`, and returns the bytes of scratch memory that a graph of it would take."""

    def has_room(self, nbytes: int) -> bool:
        """Returns whether so much memory can be set aside, and all work that has run so far would still fit."""

    def capture(self, work: Callable[[], None]) -> CapturedGraph:
        """Captures the device work that `work` launches, without running it."""

    def drop_all(self) -> None:
        """Frees all graphs, which must happen before their process groups are destroyed."""
