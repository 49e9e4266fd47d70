"""Keeps two runs out of one folder. A killed run's hold ends by itself."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from filelock import FileLock, Timeout
from upath import UPath

from ftrain.checkpoint.storage import is_local, make_folder
from ftrain.core.errors import RunError, UserError

# Long enough for the ranks of a launcher that was just killed to follow it.
_WAIT_SECONDS = 2.0
BEAT_SECONDS, _MISSED_BEATS = 3.0, 4


@contextmanager
def hold(folder: UPath) -> Iterator[Callable[[], None]]:
    """Yields a check that raises if the hold has been lost."""
    busy = UserError(f"Another run is writing to {folder}. Wait for it, stop it, or choose another `out`.")
    if not is_local(folder):
        with _lease(folder / ".lock", busy) as check:
            yield check
        return
    try:
        make_folder(folder)
        # The kernel drops this lock with the process, however that ends.
        held = FileLock(str(folder / ".lock"), thread_local=False).acquire(_WAIT_SECONDS)
    except Timeout:
        raise busy from None
    except OSError as error:
        raise UserError(f"Cannot write to out = {folder}: {error.strerror}. Choose another folder.") from error
    with held:
        yield lambda: None


@contextmanager
def _lease(path: UPath, busy: UserError) -> Iterator[Callable[[], None]]:
    """An object store has no locks. The holder rewrites a file, and one that stops changing is free."""

    def read() -> str:
        try:
            return path.fs.cat_file(path.path).decode()
        except FileNotFoundError:
            return ""

    if seen := read():
        for _ in range(_MISSED_BEATS):
            time.sleep(BEAT_SECONDS)
            if read() not in (seen, ""):
                raise busy
    owner, released = secrets.token_hex(8), threading.Event()
    try:
        path.write_text(owner)
    except OSError as error:
        raise UserError(f"Cannot write to out = {path.parent}: {error}. Check the bucket and your access.") from error

    def beat() -> None:
        for number in count():
            if released.wait(BEAT_SECONDS):
                return
            with suppress(OSError):
                if read().startswith(owner):
                    path.write_text(f"{owner} {number}")

    def check() -> None:
        if not read().startswith(owner):
            raise RunError(f"Another run has taken over {path.parent}, so this one stops. Give each its own `out`.")

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        released.set()
        heart.join()
        if read().startswith(owner):
            path.unlink()
