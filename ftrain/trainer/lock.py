"""Keeps two runs out of one folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from upath import UPath

from ftrain.checkpoint.storage import is_local, make_folder
from ftrain.core.errors import RunError, Unavailable, UserError
from ftrain.files import locks

# Long enough for the ranks of a launcher that was just killed to exit too.
_WAIT_SECONDS = 2.0


@dataclass(frozen=True)
class Hold:
    """A run's exclusive claim on its folder."""

    lease: locks.Lease

    def check(self, looks: bool = True) -> None:
        """Raises if the folder has been moved or taken over.

        Call it before each write by path. With `looks` false it reads no file, and relies on what the lease's last
        heartbeat found.
        """
        if self.lease.is_lost or (looks and not self.lease.is_held()):
            raise RunError(
                f"{self.lease.path.parent} has been moved, or another run has taken it over, so this run stops and "
                "writes nothing more there. Its checkpoints are whole: run the spec.toml that lies beside them."
            )


@contextmanager
def hold(folder: UPath) -> Iterator[Hold]:
    """Creates the run's folder and locks it for the length of the block. It raises if another run holds it."""
    lease_file, lock_file = (folder / ".lease", folder / ".lock") if is_local(folder) else (folder / ".lock", None)
    with ExitStack() as stack:
        try:
            make_folder(folder)
            lease = stack.enter_context(locks.held(lease_file, lock_file, _WAIT_SECONDS))
        except locks.BusyError:
            raise Unavailable(
                f"Another run is writing to {folder}. Wait for it, stop it, or choose another `out`."
            ) from None
        except Exception as error:  # Each store's client has errors of its own.
            cause = getattr(error, "strerror", None) or error
            kind = UserError if is_local(folder) else Unavailable
            raise kind(f"Cannot write to out = {folder}: {cause}. Check your access, or choose another.") from None
        yield Hold(lease)
