"""Builds kernels for GPUs that are not here. These functions need a process that does not interpret Triton."""

import torch
import triton
import triton.language as tl

from benchmarks.posing.driver import building_launches
from benchmarks.posing.gpus import GPUS
from benchmarks.posing.inductor import build, posing_as
from ftrain.backends.checking.comparing import compare
from ftrain.core.precision import precision_named
from tests.support.generated import backend_of, compiling_for
from tests.support.parity import Case


def build_own_kernels(gpu_name, precision):
    """Builds what the self-check launches on that GPU. Returns the launches' names and targets, by fast kernel."""
    gpu = GPUS[gpu_name]
    backend = backend_of(gpu, has_triton=True)
    dtype = precision_named(precision, backend.precision).compute
    built = {}
    for kernel in backend.kernels:
        if kernel.needs_triton and backend.can_use(kernel):
            with posing_as(gpu), building_launches(gpu) as launches:
                compare(kernel, {"dtype": dtype} | kernel.typical, "cpu")
            built[kernel.name] = {(launch.name, launch.target) for launch in launches}
    return built


def build_step(gpu_name, precision):
    """Builds all kernels of a small Llama's step, and returns the names of Inductor's."""
    gpu = GPUS[gpu_name]
    options = {"device": backend_of(gpu, has_triton=True), "precision": precision, "microbatch": 1}
    options |= {"compile": True, "cuda_graphs": False, "donate": True}
    case = Case("llama", {"layers": 1, "ffn": 48}, options=options, optimizer="adamw", clip=1.0, rows=2)
    init, step = case.compile()
    with compiling_for(gpu) as graphs, building_launches(gpu):
        step(init(), case.batch(0))
    names = []
    for graph in graphs:
        names += build(graph)
    return names


@triton.jit
def _tile_matmul(x, INNER: tl.constexpr):
    outer = tl.arange(0, 64)
    inner = tl.arange(0, INNER)
    a = tl.load(x + outer[:, None] * INNER + inner[None, :])
    b = tl.load(x + inner[:, None] * 64 + outer[None, :])
    tl.store(x + outer[:, None] * 64 + outer[None, :], tl.dot(a, b))


def build_matmul_of_128_kib(gpu_name):
    """Builds a kernel that holds two tiles of 64 KiB in shared memory."""
    with building_launches(GPUS[gpu_name]):
        _tile_matmul[(1,)](torch.empty(64, 512, dtype=torch.float16), 512, num_warps=8)
