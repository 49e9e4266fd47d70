"""Capturing work as a CUDA graph."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch


class CudaGraphs:
    """The `Capturer` of a process's GPU."""

    def __init__(self) -> None:
        self._live: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def has_room(self) -> bool:
        """Returns whether twice the memory of the last steps is free. The graphs' pool is closed to other work."""
        before = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        needed = before - torch.cuda.memory_reserved()
        idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + idle >= 2 * needed

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Captures `work` as a CUDA graph, without running it.

        All graphs share a memory pool, and cuBLAS's workspace in it, so results must be read before the next replay.
        """
        pool = next((graph.pool() for graph in self._live), None)
        try:
            graph = _captured(work, pool)
        except RuntimeError as error:
            # Until some capture ends well, torch's generator believes that one is under way.
            with suppress(RuntimeError):
                _captured(lambda: torch.zeros((), device="cuda"), None)
            # Ending a broken capture raises too, and hides what broke it.
            raise error.__context__ or error from None
        self._live.add(graph)
        return graph

    def drop_all(self) -> None:
        """Frees every CUDA graph. NCCL would wait forever to close a communicator that a graph still holds."""
        for graph in list(self._live):
            graph.reset()
        self._live.clear()


@cache
def capturer() -> CudaGraphs:
    graphs = CudaGraphs()
    atexit.register(graphs.drop_all)
    return graphs


def _captured(work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream, which a failed capture does not. Other threads save checkpoints meanwhile.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        work()
    return graph
