"""The pretend GPU's memory: tensors that are on the device to torch, and the counts of a caching allocator."""

import weakref
from dataclasses import dataclass, field

import torch

NAME = "pretend"
CAPACITY = 1 << 36


@dataclass(eq=False)
class Pool:
    """Memory that is reserved at its highest use, and stays so until the cache is emptied."""

    allocated: int = 0
    reserved: int = 0
    users: int = 0
    """The graphs that hold it. Its cache cannot be emptied meanwhile."""
    storages: weakref.WeakSet = field(default_factory=weakref.WeakSet)


class Allocator:
    def __init__(self):
        self.capacity = CAPACITY
        self.peak = 0
        self.ordinary = Pool()
        self.graph_pools = {}
        self.capturing_into = set()
        """The ids of the pools into which it believes that a capture is under way."""

    @property
    def pools(self):
        return [self.ordinary, *self.graph_pools.values()]

    def allocated(self):
        return sum(pool.allocated for pool in self.pools)

    def reserved(self):
        return sum(pool.reserved for pool in self.pools)

    def empty_cache(self):
        if self.capturing_into:
            return
        for pool in self.pools:
            if not pool.users:
                pool.reserved = pool.allocated

    def allocate(self, storage, pool):
        nbytes = storage.nbytes()
        if pool.allocated + nbytes > pool.reserved:
            self._reserve(pool, pool.allocated + nbytes)
        pool.allocated += nbytes
        self.peak = max(self.peak, self.allocated())
        if pool is not self.ordinary:
            pool.storages.add(storage)
        weakref.finalize(storage, _free, pool, nbytes).atexit = False

    def _reserve(self, pool, total):
        if self.reserved() - pool.reserved + total > self.capacity:
            self.empty_cache()
        if self.reserved() - pool.reserved + total > self.capacity:
            raise torch.OutOfMemoryError("The pretend GPU is out of memory.")
        pool.reserved = total


def _free(pool, nbytes):
    pool.allocated -= nbytes


allocator = Allocator()
_pinned = weakref.WeakSet()


def is_on_device(x):
    return isinstance(x, torch.Tensor) and not x.is_cpu


def to_device(host, pool, into=None):
    """Returns a device tensor that takes over the memory of `host`. It is `into`, if that is given."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.host = memory
    allocator.allocate(storage, pool)
    x = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    run_cpu_kernel(set_storage, x, storage, host.storage_offset(), host.shape, host.stride())
    return x


def host_view(x):
    """Returns a host tensor on the memory of the device tensor `x`."""
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())


def run_cpu_kernel(operator, *arguments):
    """Calls the CPU's kernel on device tensors, which suits operators that touch no element."""
    return operator._op_dk(torch._C.DispatchKey.CPU, *arguments)


def poison(memory):
    """Sets all bits, which is NaN or -1, so that reading what nobody wrote shows in the results."""
    memory.fill_(255)


def pin(x):
    if not x.is_cpu:
        raise RuntimeError("Only a host tensor can be pinned.")
    pinned = x if is_pinned(x) else x.clone()
    _pinned.add(pinned.untyped_storage())
    return pinned


def is_pinned(x):
    return x.untyped_storage() in _pinned
