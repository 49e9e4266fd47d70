"""Recording work as a CUDA graph."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch

_live: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


def has_room() -> bool:
    """Returns whether twice the memory of the last steps is free, since the graphs' pool is closed to other work."""
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    needed, idle = before - torch.cuda.memory_reserved(), torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + idle >= 2 * needed


def capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Captures `work` as a CUDA graph, without running it.

    All graphs share a memory pool, and cuBLAS's workspace in it, so a replay's results must be read before the next.
    """
    try:
        graph = _captured(work, next((each.pool() for each in _live), None))
    except RuntimeError as error:
        # Until some capture ends well, torch's generator believes that one is under way.
        with suppress(RuntimeError):
            _captured(lambda: torch.zeros((), device="cuda"), None)
        # Ending a broken capture raises too, and hides what broke it.
        raise error.__context__ or error from None
    _live.add(graph)
    return graph


def _captured(work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    # The outer block restores the stream, which a failed capture does not. Other threads save checkpoints meanwhile.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, capture_error_mode="thread_local"),
    ):
        work()
    return graph


@atexit.register
def drop_all() -> None:
    """Frees every CUDA graph. NCCL would wait forever to close a communicator that a graph still holds."""
    for graph in list(_live):
        graph.reset()
    _live.clear()
