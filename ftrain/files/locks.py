"""One holder at a time, on any file system or object store. A killed holder's claim ends by itself.

The claim is a lease: a file that its holder keeps rewriting, and that is free once it stops changing. Where the
kernel has flock, that tells at once whether a holder on this machine is alive.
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
    """A live holder has it."""


class Lease:
    def __init__(self, path: UPath) -> None:
        self.path, self._owner = path, f"{socket.gethostname()} {secrets.token_hex(8)}"
        self.is_lost = False
        """Whether the last look found another holder, or none."""
        self._writing = threading.Lock()

    def is_held(self) -> bool:
        """It looks now."""
        with self._writing:
            self.is_lost = not (self._read() or "").startswith(self._owner)
        return not self.is_lost

    def take(self, has_flock: bool, patience: float | None) -> None:
        while (seen := self._read()) is not None and not (has_flock and seen.split()[:1] == self._owner.split()[:1]):
            if not self._is_beating(seen):
                break
            if patience is not None:
                raise BusyError
        self.path.write_text(self._owner)

    def keep(self, released: threading.Event) -> None:
        for number in count():
            if released.wait(BEAT_SECONDS):
                return
            # An outage must not end the beat, and each store's client has errors of its own.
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
    """`lock_file` is for flock, if the place is local. It waits `patience` seconds for a live holder; None for ever."""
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
    """False where the file system has no flock."""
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
