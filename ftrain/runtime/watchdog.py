"""Ends the process when a replayed CUDA graph does not finish in time. NCCL's own watchdog cannot see into a graph.

The host may block anywhere behind a stalled replay: in reading a loss, in saving, or in a user's hook. No exception
can reach it there, so a thread does the watching. That thread makes no call to the driver, since a blocked thread may
hold the driver's lock. It only reads a counter in host memory, which each graph raises as its last act.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

from ftrain.backends import Backend
from ftrain.core.errors import RunError

_POLL_SECONDS = 0.2


def _print_error(error: RunError) -> None:
    # A live display, or a notebook, may have replaced sys.stderr by something that needs the blocked thread.
    os.write(2, f"Error: {error}\n".encode())


report_stall: Callable[[RunError], None] = _print_error
"""What is done with the error just before the process exits. A launcher that shows its ranks' errors replaces it."""


class Launch(NamedTuple):
    """A replay that the host has started."""

    label: str
    """What it computes, such as "step 12"."""
    rank: int
    timeout: float


class Watchdog:
    """The watcher of all replays on one device."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._finished_on_device = torch.zeros(1, dtype=torch.int64, device=device)
        self._finished_on_host = backend.pinned(torch.zeros(1, dtype=torch.int64))
        self._finished = self._finished_on_host.numpy()
        self._launches: deque[Launch] = deque()
        threading.Thread(target=self._watch, name="ftrain watchdog", daemon=True).start()

    def mark_end(self) -> None:
        """Launches the work by which the device reports that it has come so far. Every capture must end with it."""
        self._finished_on_device.add_(1)
        self._finished_on_host.copy_(self._finished_on_device, non_blocking=True)

    def expect(self, launch: Launch) -> None:
        """Notes that a graph has just been replayed."""
        self._launches.append(launch)

    def _watch(self) -> None:
        seen = 0
        waiting_since = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            # A replay's time starts when the one before it ends, however far the host has run ahead.
            while self._launches and seen < self._finished[0]:
                self._launches.popleft()
                seen += 1
                waiting_since = now
            if not self._launches:
                waiting_since = now
            elif now - waiting_since > self._launches[0].timeout + _POLL_SECONDS:
                _end_process(self._launches[0])


@cache
def watchdog_for(backend: Backend, device: torch.device) -> Watchdog:
    """Returns the device's watchdog. It lasts as long as the process, since graphs write to its memory."""
    return Watchdog(backend, device)


def _end_process(stalled: Launch) -> None:
    error = RunError(
        f"Rank {stalled.rank} waited {stalled.timeout:g} s for its GPU to finish {stalled.label}. "
        "A rank or a GPU is stuck or cut off; if it is only slow, raise train.timeout."
    )
    try:
        with suppress(OSError, AttributeError, ValueError):
            sys.stdout.flush()
        report_stall(error)
    finally:
        # An orderly exit would wait for the GPU too.
        os._exit(1)
