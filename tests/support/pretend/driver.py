"""Gives torch the pretend GPU, and ftrain its CUDA backend on it. Only the driver's answers are made up."""

import gc
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ftrain import backends
from ftrain.backends.cuda import Cuda
from ftrain.backends.fast_kernel import NOT_NVIDIA
from ftrain.optim.orthogonal import orthogonalize, orthogonalize_in
from tests.support.pretend import kernels, memory
from tests.support.pretend.memory import NAME, allocator
from tests.support.pretend.stream import Graph, capture, end_allocating, new_pool_id, release_pool, stream

CAPABILITIES = {"H100": (9, 0), "A100": (8, 0), "T4": (7, 5), "ROCm": NOT_NVIDIA}
_plugged_in = SimpleNamespace(name="H100")


class Event:
    """A `Moment` by the host's clock."""

    def __init__(self):
        self.time = time.perf_counter()

    def since(self, earlier):
        stream.synchronize()
        return self.time - earlier.time


@dataclass(frozen=True, kw_only=True)
class PretendCuda(Cuda):
    device: str = NAME

    @classmethod
    def here(cls):
        return cls.of(CAPABILITIES[_plugged_in.name])

    def device_count(self):
        return 1

    def take_device(self, local_rank):
        return torch.device(NAME, 0)

    def transport(self):
        return f"cpu:gloo,{NAME}:gloo"

    def moment(self):
        return Event()


PRETEND = PretendCuda(head_logits=1 << 13)
"""An H100 whose head takes a test's rows in several chunks."""


def install():
    """Makes the pretend GPU this process's accelerator, for good. Returns the backend for its process group."""
    # These are the CPU's kernels for the operators that only CUDA has.
    import tests.support.gpu  # noqa: F401

    _setup_privateuseone_for_python_backend(NAME)
    kernels.register()
    _answer_for_the_driver()
    backends._BACKENDS[NAME] = f"{__name__}:PretendCuda"
    orthogonalize.register_kernel(NAME, _orthogonalize)
    return PRETEND.transport()


def plug_in(name):
    """Starts afresh, with a GPU of this name."""
    _plugged_in.name = name
    backends.backend_for.cache_clear()
    # The trainer freezes the objects that it finds.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    stream.waits.clear()
    stream.captures = 0
    stream.replays = 0
    allocator.capacity = memory.CAPACITY
    allocator.empty_cache()
    allocator.peak = allocator.allocated()


def _orthogonalize(*arguments):
    return orthogonalize_in(backends.backend_for(NAME).muon_dtype, *arguments)


def _properties(index):
    return SimpleNamespace(name=f"pretend {_plugged_in.name}", multi_processor_count=1, total_memory=allocator.capacity)


def _answer_for_the_driver():
    answers = {
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": new_pool_id,
        "current_device": lambda: 0,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "synchronize": stream.synchronize,
        "empty_cache": allocator.empty_cache,
        "memory_allocated": allocator.allocated,
        "memory_reserved": allocator.reserved,
        "max_memory_allocated": partial(getattr, allocator, "peak"),
        "mem_get_info": lambda: (allocator.capacity - allocator.reserved(), allocator.capacity),
        "get_device_properties": _properties,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    torch._C._cuda_endAllocateToPool = lambda device, pool: end_allocating(pool)
    torch._C._cuda_releasePool = lambda device, pool: release_pool(pool)
    torch.accelerator.max_memory_allocated = torch.cuda.max_memory_allocated
    torch.accelerator.max_memory_reserved = allocator.reserved

    module = torch.get_device_module(NAME)
    module.mem_get_info = torch.cuda.mem_get_info
    module.get_device_properties = _properties
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.Tensor.pin_memory = memory.pin
    torch.Tensor.is_pinned = memory.is_pinned
