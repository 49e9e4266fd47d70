"""Recording work as a CUDA graph."""

import atexit
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

_live: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


def capture(work: Callable[[], None], beside: Any) -> torch.cuda.CUDAGraph:
    """Graphs that share a pool may be replayed in any order, provided that each one's results are read at once."""
    # A graph's pool is closed to other work, so there must be room for what the step needs twice.
    if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved() - torch.cuda.memory_allocated():
        raise MemoryError("there is too little free memory on the GPU")
    graph, pool = torch.cuda.CUDAGraph(), beside.pool() if beside else None
    # The outer block restores the stream, which a failed capture does not. Other threads save checkpoints meanwhile.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        work()
    _live.add(graph)
    return graph


@atexit.register
def drop_all() -> None:
    """NCCL waits forever to close a communicator that a graph still holds."""
    for graph in list(_live):
        graph.reset()
    _live.clear()
