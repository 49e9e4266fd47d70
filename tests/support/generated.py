"""Steps whose graphs are Inductor's code for a GPU, run on CPU tensors by Triton's interpreter."""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from benchmarks.posing.inductor import generate
from ftrain.backends.cpu import Cpu
from ftrain.backends.cuda import Cuda
from ftrain.backends.fast_kernel import NOT_NVIDIA
from ftrain.runtime.graph_cache import GraphCache
from tests.support.gpu import INTERPRETS, GpuOnCpu

# What Inductor's wrapper asks of the GPU, and what does the same on a CPU.
_ON_THE_CPU = {
    r"with torch\.cuda\._DeviceGuard\(0\):": "if True:",
    r"torch\.cuda\.set_device\(0\)": "pass",
    r"from torch\._C import _cuda_getCurrentRawStream.*": "",
    r"get_raw_stream\(0\)": "0",
    r"empty_strided_cuda\(": "unwritten(",
    r"device\(type='cuda', index=0\)": "device(type='cpu')",
}


@dataclass(frozen=True, kw_only=True)
class _Posed(GpuOnCpu):
    """It keeps the options that only Triton's kernels take, and gives a tiny model the epilogues of a large one."""

    least_fused: int = 1
    update_options = Cuda.update_options
    device_count = Cpu.device_count


def backend_of(gpu, **settings):
    """Returns the CUDA backend as it is on `gpu`, for CPU tensors."""
    return _Posed.of(NOT_NVIDIA if gpu.gcnArchName else gpu.capability, **settings)


@contextmanager
def compiling_for(gpu):
    """Compiles the graphs of every compiled step for `gpu`, and gives the list of what Inductor has made of them.

    ftrain's own operators run as they are, so their Triton kernels are interpreted too. In a process that has no
    interpreter, the code is only generated, and the graphs run eagerly.
    """
    graphs = []

    def compile_graph(cache, graph, options):
        if not cache.compiler:
            return graph.module.forward
        generated = generate(graph.module, _is_on_host, options, gpu, _load if INTERPRETS else None)
        graphs.append(generated)
        return generated.run or graph.module.forward

    with mock.patch.object(GraphCache, "_compile", compile_graph):
        yield graphs


def _is_on_host(placeholder):
    return placeholder.name.startswith(("counts", "is_first"))


def _load(source):
    """Returns the function `call` of Inductor's source, for CPU tensors."""
    for pattern, replacement in _ON_THE_CPU.items():
        source = re.sub(pattern, replacement, source)
    namespace = {"__name__": "generated", "unwritten": _unwritten}
    exec(source, namespace)
    return namespace["call"]


def _unwritten(size, stride, dtype):
    """Allocates memory with all bits set, which is NaN or -1, so that a read of what no kernel wrote shows."""
    x = torch.empty_strided(size, stride, dtype=dtype)
    x.untyped_storage().fill_(1 if dtype == torch.bool else 0xFF)
    return x
