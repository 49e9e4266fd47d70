"""What a run shows: a live line on a terminal, and plain lines everywhere."""

import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from ftrain.core.redaction import redacted

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Returns `text` with its control characters escaped, so that a user's text cannot control the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def plain_console(**options: Any) -> Console:
    """Returns a rich Console that prints text as it is, and escapes what stdout cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)


@contextmanager
def _reader_may_be_gone() -> Iterator[None]:
    """Discards all further output if a write fails, since a closed pipe or terminal must not end a run."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Report:
    """A run's terminal output: its messages, step lines and progress bar. A `quiet` one prints nothing."""

    def __init__(self, steps: int, every: int, quiet: bool) -> None:
        self.steps, self.every = steps, every
        self._console = plain_console(quiet=quiet)
        columns = SpinnerColumn(), BarColumn(16), TextColumn("{task.description}", markup=False)
        hidden = quiet or not self._console.is_terminal
        self._progress = Progress(*columns, console=self._console, transient=True, disable=hidden, refresh_per_second=4)
        self._task = self._progress.add_task("starting", total=steps)
        self._seconds_a_step: float | None = None

    @contextmanager
    def live(self) -> Iterator[None]:
        self._progress.start()
        try:
            yield
        finally:
            with _reader_may_be_gone():
                self._progress.stop()

    def say(self, text: str) -> None:
        with _reader_may_be_gone():
            if not self._progress.disable:
                self._console.print(printable(redacted(text)))
            elif not self._console.quiet:
                # Without a progress bar to redraw, `print` will do, and takes a tenth of rich's time.
                print(printable(redacted(text)), flush=True)

    def busy(self, text: str) -> None:
        """Shows `text` beside the progress bar."""
        self._progress.update(self._task, description=text)

    def step(self, line: dict[str, Any], first: bool) -> None:
        """Updates the progress bar from a step's metrics, and prints them for the first, last and every nth step."""
        step, seconds = line["step"], line["step_seconds"]
        text = f"step {step}/{self.steps}  loss {line['loss']:.4f}  {line['tokens_per_second']:,.0f} tokens/s"
        if not first:
            text += f"  MFU {line['mfu']:.0%}" if "mfu" in line else ""
            self._seconds_a_step = 0.9 * (self._seconds_a_step or seconds) + 0.1 * seconds
            text += f"  {timedelta(seconds=round(self._seconds_a_step * (self.steps - step)))} left"
        if not self._progress.disable:
            self._progress.update(self._task, completed=step, description=text)
        if first or step % self.every == 0 or step == self.steps:
            self.say(text)

    def validation(self, step: int, means: Mapping[str, float]) -> None:
        self.say(f"step {step}/{self.steps}  validation " + "  ".join(f"{name} {x:.4f}" for name, x in means.items()))
