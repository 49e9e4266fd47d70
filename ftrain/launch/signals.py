"""SIGTERM, SIGUSR1, SIGHUP and Ctrl-C, as a request to stop. A second Ctrl-C quits at once."""

import os
import signal
import threading
from collections.abc import Callable

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
# SIGHUP stays ignored under `nohup`.
STOP_SIGNALS |= set() if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else {signal.SIGHUP}


class StopRequest:
    """A flag that a stop signal sets, after which it calls `then`.

    Make it before any other thread, since it blocks the signals, and threads and child processes inherit that. A signal
    to the whole process group then kills neither a rank that is still importing torch, nor the C++ compiler that a rank
    is waiting for.
    """

    def __init__(self) -> None:
        self.event = threading.Event()
        self.then: Callable[[], None] = lambda: None
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=self._listen, daemon=True).start()

    def __bool__(self) -> bool:
        return self.event.is_set()

    def request(self) -> None:
        self.event.set()
        self.then()

    def quit_on_request(self) -> None:
        """Makes a stop request exit the process at once, for work that has nothing to save."""
        self.then = lambda: os._exit(128 + signal.SIGINT)

    def _listen(self) -> None:
        interrupted = False
        while number := signal.sigwait(STOP_SIGNALS):
            if number == signal.SIGINT and interrupted:
                os._exit(128 + number)
            interrupted |= number == signal.SIGINT
            self.request()
