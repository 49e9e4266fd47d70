"""An exclusive lock that works on any file system or object store, and frees itself if its holder is killed.

The lock is a lease: a file that its holder keeps rewriting, and that is free once it stops changing. Where the file
system has flock, that tells at once whether a holder on this machine is alive.
"""

import errno
import fcntl
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import IO

from upath import UPath

BEAT_SECONDS, _MISSED_BEATS = 3.0, 4

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class BusyError(Exception):
    """Raised when another live process holds the lock."""


class Lease:
    """A claim on a lock: a file that names its holder, who rewrites it as a heartbeat."""

    def __init__(self, path: UPath) -> None:
        self.path, self._owner = path, f"{socket.gethostname()} {secrets.token_hex(8)}"
        self.is_lost = False
        """Whether the last check found that the lease has another holder, or none."""
        self._writing = threading.Lock()

    def is_held(self) -> bool:
        """Reads the lease's file, updates `is_lost`, and returns whether this holder still has the lease."""
        with self._writing:
            self.is_lost = not (self._read() or "").startswith(self._owner)
        return not self.is_lost

    def take(self, has_flock: bool, patience: float | None) -> None:
        """Claims the lease once it is free. Raises `BusyError` if its holder is alive, unless `patience` is None."""
        while (seen := self._read()) is not None and not (has_flock and seen.split()[:1] == self._owner.split()[:1]):
            if not self._is_beating(seen):
                break
            if patience is not None:
                raise BusyError
        self.path.write_text(self._owner)

    def keep(self, released: threading.Event) -> None:
        """Renews the lease every `BEAT_SECONDS` until `released` is set."""
        for number in count():
            if released.wait(BEAT_SECONDS):
                return
            # An outage must not end the heartbeat, and each store's client has errors of its own.
            with suppress(Exception):
                if self.is_held():
                    with self._writing:
                        self.path.write_text(f"{self._owner} {number}")

    def _is_beating(self, seen: str) -> bool:
        for _ in range(4 * _MISSED_BEATS):
            time.sleep(BEAT_SECONDS / 4)
            if (now := self._read()) != seen:
                return now is not None
        return False

    def _read(self) -> str | None:
        try:
            # In one request: a store refuses to go on with a file that has changed since it was opened.
            return self.path.fs.cat_file(self.path.path).decode(errors="replace")
        except FileNotFoundError:
            return None


@contextmanager
def held(lease_file: UPath, lock_file: UPath | None, patience: float | None) -> Iterator[Lease]:
    """Holds the lock until the block ends, and yields its lease.

    `lock_file` is the file to flock, or None if the location is not local. It waits `patience` seconds for a live
    holder before it raises `BusyError`, or for ever if `patience` is None.
    """
    with ExitStack() as stack:
        has_flock = lock_file is not None and _flock(stack.enter_context(open(str(lock_file), "a")), patience)
        (lease := Lease(lease_file)).take(has_flock, patience)
        heart = threading.Thread(target=lease.keep, args=(released := threading.Event(),), daemon=True)
        heart.start()
        try:
            yield lease
        finally:
            released.set()
            heart.join()
            with suppress(Exception):
                if lease.is_held():
                    lease_file.unlink()


def _flock(file: IO[str], patience: float | None) -> bool:
    """Takes an exclusive flock on `file`. Returns False if the file system does not support flock."""
    deadline = time.monotonic() + (patience or 0)
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if patience is None else fcntl.LOCK_NB))
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise BusyError from None
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            return False
