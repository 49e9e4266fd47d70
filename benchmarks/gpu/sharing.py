"""Runs processes side by side on one GPU, as far as the cores and the GPU's memory allow."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress

import psutil
import torch

# What the processes' CUDA contexts take beside their tensors.
_RESERVE_GIB = 3
# Kernels that a process has launched still run after it is paused.
_DRAINING_SECONDS = 0.4


class SharedGpu:
    """Admits processes in the order of asking, except that a small one may pass one that does not fit yet."""

    def __init__(self, logs):
        self.logs = logs
        self.total_gib = 1000
        if torch.cuda.is_available():
            self.total_gib = torch.cuda.get_device_properties(0).total_memory / 2**30 - _RESERVE_GIB
        self._free_gib = self.total_gib
        self._free_cores = len(os.sched_getaffinity(0))
        self._running = set()
        self._freed = asyncio.Condition()
        self._turn = asyncio.Lock()

    def log(self, name):
        stem = "".join(letter if letter.isalnum() else "-" for letter in name)
        return self.logs / f"{stem}.log"

    @asynccontextmanager
    async def process(self, name, gib, *arguments, **pipes):
        """Starts `python -m *arguments` once there is room for it, and kills it at the end of the block."""
        async with self._share(min(gib, self.total_gib)):
            with self.log(name).open("w") as log:
                pipes = {"stdout": log, "stderr": log} | pipes
                async with self._turn:
                    child = await asyncio.create_subprocess_exec(sys.executable, "-m", *arguments, **pipes)
                    self._running.add(child)
            try:
                yield child
            finally:
                _signal(child, signal.SIGKILL)
                self._running.discard(child)
                await child.wait()

    @asynccontextmanager
    async def alone(self, child):
        """Pauses every other process, so that `child` can be timed."""
        async with self._turn:
            others = self._running - {child}
            for other in others:
                _signal(other, signal.SIGSTOP)
            try:
                await asyncio.sleep(_DRAINING_SECONDS)
                yield
            finally:
                for other in others:
                    _signal(other, signal.SIGCONT)

    @asynccontextmanager
    async def _share(self, gib):
        async with self._freed:
            await self._freed.wait_for(lambda: gib <= self._free_gib and self._free_cores)
            self._free_gib -= gib
            self._free_cores -= 1
        try:
            yield
        finally:
            async with self._freed:
                self._free_gib += gib
                self._free_cores += 1
                self._freed.notify_all()


def _signal(child, number):
    """Signals a process and all its descendants, such as Inductor's workers."""
    if child.returncode is not None:
        return
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(child.pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
