"""The pretend GPU's one stream, and CUDA graphs with the behaviour of torch 2.11's, its faults included."""

import threading
import traceback
import weakref
from contextlib import contextmanager
from itertools import count

import torch
from torch.utils._pytree import tree_leaves

from tests.support.pretend.memory import Pool, allocator, poison


class Stream:
    def __init__(self):
        self.capturing = None
        """The graph that is being captured."""
        self.waits = []
        """What the host has waited for, and where."""
        self.captures = 0
        self.replays = 0
        self.stalls_at = None
        """The number of the replay that never ends."""
        self.on_stall = lambda: None
        self.generator_is_capturing = False

    @property
    def is_stalled(self):
        return self.stalls_at is not None and self.replays >= self.stalls_at

    @property
    def pool(self):
        """Where new tensors go."""
        return allocator.graph_pools[self.capturing.pool()] if self.capturing else allocator.ordinary

    def synchronize(self):
        if self.capturing:
            self.capturing.is_broken = True
            raise RuntimeError(f"operation not permitted when stream is capturing, at {_caller()}")
        if self.is_stalled:
            threading.Event().wait()

    def wait_for(self, what):
        """Notes a wait that is hidden in an operator, unlike a call of `synchronize`."""
        self.waits.append(f"{what} at {_caller()}")
        self.synchronize()


def _caller():
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("ftrain."):
            return f"{frame.f_globals['__name__']}:{line}"
    return "the test"


stream = Stream()
_pool_numbers = count(1)
# A failed capture stays in the allocator of pinned memory for good.
_pinned_captures = {}


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`. It replays kernels on the same memory, and owns none outside its pool."""

    def __init__(self):
        self.is_broken = False
        self._pool_id = None
        self._kernels = []
        self._borrowed = []
        self._overwritten = []
        self._release = lambda: None

    def pool(self):
        return self._pool_id

    def capture_begin(self, pool_id):
        pool = allocator.graph_pools.get(pool_id)
        assert pool is None or pool.users, "The pool has ended with its last graph."
        assert all(graph() is not None for graph in _pinned_captures.values()), "torch points at a freed graph."
        if pool_id in _pinned_captures:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        allocator.graph_pools.setdefault(pool_id, Pool()).users += 1
        allocator.capturing_into.add(pool_id)
        _pinned_captures[pool_id] = weakref.ref(self)
        self._pool_id = pool_id
        stream.capturing = self
        stream.generator_is_capturing = True

    def capture_end(self):
        stream.capturing = None
        # The kernels had to run, to give the shapes of their results. A real capture changes nothing.
        while self._overwritten:
            tensor, values = self._overwritten.pop()
            tensor.copy_(values)
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")
        end_allocating(self._pool_id)
        del _pinned_captures[self._pool_id]
        self._release = weakref.finalize(self, release_pool, self._pool_id)
        self._poison_pool()
        stream.generator_is_capturing = False
        stream.captures += 1

    def note_use(self, x):
        storage = x.untyped_storage()
        if storage not in stream.pool.storages:
            self._borrowed.append((weakref.ref(storage), f"{x.dtype}{list(x.shape)}"))

    def note_write(self, host):
        self._overwritten.append((host, host.clone()))

    def add(self, kernel, results):
        self._kernels.append((kernel, tree_leaves(results)))

    def replay(self):
        assert self._kernels, "The graph is empty, or has been reset."
        for storage, description in self._borrowed:
            if storage() is None:
                raise RuntimeError(f"an illegal memory access: the graph uses a {description} that has been freed")
        stream.replays += 1
        if stream.replays == stream.stalls_at:
            stream.on_stall()
        if stream.is_stalled:
            return
        self._poison_pool()
        for kernel, places in self._kernels:
            for place, result in zip(places, tree_leaves(kernel()), strict=True):
                if isinstance(result, torch.Tensor) and result is not place:
                    place.copy_(result)

    def reset(self):
        self._kernels = []
        self._release()

    def _poison_pool(self):
        """Any graph's scratch may lie where another graph of the pool has left its results."""
        for storage in allocator.graph_pools[self._pool_id].storages:
            poison(storage.host)


@contextmanager
def capture(graph, pool, capture_error_mode):
    """Stands in for `torch.cuda.graph`."""
    assert capture_error_mode == "thread_local", "Another thread's work would break the capture."
    stream.synchronize()
    allocator.empty_cache()
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


def new_pool_id():
    return 0, next(_pool_numbers)


def end_allocating(pool_id):
    if pool_id not in allocator.capturing_into:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    allocator.capturing_into.remove(pool_id)


def release_pool(pool_id):
    pool = allocator.graph_pools[pool_id]
    assert pool.users > 0, "The pool has been released once too often."
    pool.users -= 1
