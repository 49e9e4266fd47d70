"""Capturing work as a CUDA graph."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from ftrain.core.torch_internals import end_abandoned_pool

# The allocator reserves more than tensors take, since it cannot use every gap between them.
_FRAGMENTATION = 1.1


class CudaGraphs:
    """The `Capturer` of a process's GPU."""

    def __init__(self) -> None:
        self._live: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._pool: Any = None
        self._failed: list[torch.cuda.CUDAGraph] = []

    def measure(self, work: Callable[[], None]) -> int:
        """Runs `work`, and returns the memory that the allocator had to reserve for it.

        Resetting torch's peak would tell much the same, but the run's log and the user's own code read that peak.
        """
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        work()
        return max(0, torch.cuda.memory_reserved() - before)

    def has_room(self, nbytes: int) -> bool:
        """Returns whether the process could reach its peak so far again, with `nbytes` closed to it."""
        free, _ = torch.cuda.mem_get_info()
        allocated = torch.cuda.memory_allocated()
        available = free + torch.cuda.memory_reserved() - allocated
        largest_scratch = torch.cuda.max_memory_allocated() - allocated
        return available >= _FRAGMENTATION * (largest_scratch + nbytes)

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Captures `work` as a CUDA graph, without running it.

        All graphs share a memory pool, and cuBLAS's workspace in it, so results must be read before the next replay.
        """
        # A pool ends with its last graph. This list keeps them alive until the new one has joined.
        sharing = [graph for graph in self._live if graph.pool() == self._pool]
        if not sharing:
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        try:
            _capture_into(graph, self._pool, work)
        except BaseException:
            self._recover(graph)
            raise
        self._live.add(graph)
        return graph

    def drop_all(self) -> None:
        """Frees every CUDA graph. NCCL would wait forever to close a communicator that a graph still holds."""
        for graph in list(self._live):
            graph.reset()
        self._live.clear()

    def _recover(self, graph: torch.cuda.CUDAGraph) -> None:
        """Undoes what a failed capture has left behind in torch."""
        if end_abandoned_pool(torch.cuda.current_device(), self._pool):
            # The allocator of pinned memory still points at this graph, and Python has no call to end that.
            self._failed.append(graph)
        graph.reset()
        # That allocator would also refuse another capture into the same pool.
        self._pool = None
        # Until some capture ends well, torch's generator believes that one is under way.
        with suppress(RuntimeError):
            _capture_into(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), _launch_any_kernel)


@cache
def capturer() -> CudaGraphs:
    graphs = CudaGraphs()
    atexit.register(graphs.drop_all)
    return graphs


def _capture_into(graph: torch.cuda.CUDAGraph, pool: Any, work: Callable[[], None]) -> None:
    causes: list[BaseException] = []
    try:
        # The outer block restores the stream, which a failed capture does not. Other threads may be saving meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        ):
            try:
                work()
            except BaseException as cause:
                causes.append(cause)
    except RuntimeError as error:
        # Ending a broken capture raises too, with a message that hides what broke it.
        causes.append(error)
    if causes:
        try:
            raise causes[0]
        finally:
            # The traceback holds this frame, and with it the list: a cycle that would keep the work's tensors.
            causes.clear()


def _launch_any_kernel() -> None:
    torch.zeros((), device=torch.accelerator.current_accelerator())
