"""Opens a source's files in turn, and shows on standard error how far into them the work is."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from rich.console import Console
from rich.progress import Progress

from ftrain.data.formats.reading import Reader

# The interval between progress lines when standard error is not a terminal.
_LINE_SECONDS = 10.0


class Reading:
    """One pass over a source's files, with a progress bar. Iterating yields each reader with its open file."""

    def __init__(self, readers: Sequence[Reader], verb: str = "Tokenizing", quiet: bool = False) -> None:
        self.readers, self.sizes = readers, [reader.file.path.stat().st_size for reader in readers]
        self._console = Console(stderr=True, highlight=False, quiet=quiet)
        self._verb = verb
        self._bar = Progress(
            console=self._console, transient=True, redirect_stdout=False, disable=not self._console.is_terminal
        )
        self._total = sum(self.sizes) or 1
        self._task = self._bar.add_task(verb, total=self._total)
        self._raw: IO[bytes] | None = None
        self._done, self._said = 0, time.monotonic()

    def __iter__(self) -> Iterator[tuple[Reader, IO[bytes]]]:
        for reader, size in zip(self.readers, self.sizes, strict=True):
            with reader.open() as self._raw:
                yield reader, self._raw
            self._done += size

    def show(self) -> None:
        """Updates the progress bar, or without a terminal, prints a line now and then."""
        done = min(self._total, self._done + (self._raw.tell() if self._raw and not self._raw.closed else 0))
        self._bar.update(self._task, completed=done)
        if self._bar.disable and time.monotonic() - self._said > _LINE_SECONDS:
            self._console.print(f"{self._verb}: {done / self._total:.0%} of {self._total / 1e6:,.0f} MB")
            self._said = time.monotonic()

    @contextmanager
    def shown(self) -> Iterator["Reading"]:
        """Displays the progress bar until the block ends."""
        if self._bar.disable:
            yield self
        else:
            with self._bar:
                yield self
