"""Compiling for an H100 on a machine that has none: Inductor's code for a graph, and Triton's binaries.

It answers torch's questions about the card itself, so it rests on many of torch's private names.
"""

import re
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

CARD = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)
GPU, TARGET = torch.device("cuda", 0), GPUTarget("cuda", 90, 32)

_CALL = re.compile(
    r"^\s+(?:\w+ = )?(triton_\w+(?=\.run)|extern_kernels\.\w+|(?:torch\.ops\.)?aten\.[\w.]+|workspace(?=.*\.sum))[.(_]",
    re.M,
)
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)'''", re.S)


class Generated(NamedTuple):
    source: str
    moved: int
    """The bytes of every tensor that one of its Triton kernels reads or writes."""

    @property
    def launches(self):
        """Its Triton kernels and its calls of torch's own operators."""
        return _CALL.findall(
            self.source.partition("def call(")[2].partition("def get_args")[0].partition("def bench")[0]
        )


class _StopAtSourceError(Exception): ...


@contextmanager
def _pretending():
    answers = {
        "torch.cuda.get_device_properties": CARD,
        "torch.cuda.get_device_capability": (CARD.major, CARD.minor),
        "torch.cuda.current_device": 0,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        "torch._inductor.compile_fx._warn_tf32_disabled": None,
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        for owner in (CudaInterface, CudaInterface.Worker):
            stack.enter_context(mock.patch.object(owner, "get_device_properties", lambda device=None: CARD))
        stack.enter_context(mock.patch.object(CudaInterface, "get_compute_capability", lambda device=None: 90))
        # Padding products takes a stopwatch on the card, and folding constants takes its memory.
        stack.enter_context(config.patch(shape_padding=False, joint_graph_constant_folding=False))
        stack.enter_context(config.patch(force_disable_caches=True, compile_threads=1))
        yield


def generate(module, stays_on_host=lambda node: False, options=None):
    """Inductor's code for a graph that was traced on another device."""
    module, found = torch.fx.GraphModule(module, deepcopy(module.graph)), []
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
    module.recompile()

    def stop_at_source(graph):
        source = graph.codegen()[0].value
        kernels = (node for node in graph.scheduler.nodes if not node.is_extern())
        found.append(Generated(source, sum(map(_bytes_of, kernels))))
        raise _StopAtSourceError

    def example(node):
        like, device = node.meta["val"], "cpu" if stays_on_host(node) else GPU
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    with _pretending(), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        examples = [example(node) for node in module.graph.find_nodes(op="placeholder")]
        with mock.patch.object(GraphLowering, "compile_to_module", stop_at_source):
            try:
                compile_fx(module, examples, config_patches=options or None)
            except Exception:
                if not found:
                    raise
    # A graph of views alone never reaches Inductor.
    return found[0] if found else Generated("", 0)


def _bytes_of(kernel):
    parts = kernel.get_subkernel_nodes() if kernel.is_foreach() else [kernel]
    return sum(part.get_read_write_buffers_sizes() for part in parts)


def assemble(generated):
    """Builds each of its kernels into a binary for the card, with the first of Inductor's block sizes."""
    for name, source in _KERNEL.findall(generated.source):
        with _pretending():
            kernel = getattr(PyCodeCache.load(source), name)
        first, meta = kernel.configs[0], kernel.triton_meta
        build(kernel.fn, meta["signature"], meta["constants"] | first.kwargs, first.num_warps)


def build(kernel, signature, constants, warps):
    signature = signature | dict.fromkeys(constants, "constexpr")
    binary = triton.compile(ASTSource(kernel, signature, constants), TARGET, {"num_warps": warps})
    assert binary.asm["cubin"]
