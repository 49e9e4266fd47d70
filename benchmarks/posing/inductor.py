"""Inductor's code for a graph on a GPU that is not here."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch import fx
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.posing.driver import building_launches
from benchmarks.posing.gpus import H100, Gpu

CUDA = torch.device("cuda", 0)

_CALL = re.compile(
    r"^\s+(?:\w+ = )?(triton_\w+(?=\.run)|extern_kernels\.\w+|(?:torch\.ops\.)?aten\.[\w.]+|workspace(?=.*\.sum))[.(_]",
    re.M,
)
_KERNEL = re.compile(r"(\w+) = async_compile\.triton\('(\w+)', '''(.*?)'''", re.S)


@dataclass
class Generated:
    """What Inductor made of one graph. A graph of views alone never reaches it, and has no source."""

    gpu: Gpu
    source: str = ""
    kernels: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each Triton kernel that it launches, the name of its function and the source of its module."""
    moved: int = 0
    """The bytes of every tensor that one of its Triton kernels reads or writes."""
    run: Callable | None = None
    """The compiled graph, which takes the original's arguments, if its source was loaded."""

    @property
    def launches(self) -> list[str]:
        """Its Triton kernels and its calls of torch's own operators."""
        body = self.source.partition("def call(")[2]
        return _CALL.findall(body.partition("def get_args")[0].partition("def bench")[0])


@contextmanager
def posing_as(gpu: Gpu) -> Iterator[None]:
    """Answers torch's questions about the GPU as `gpu` would. Inductor can be deceived only with one of NVIDIA's."""
    answers = {
        "torch.cuda.get_device_properties": gpu,
        "torch.cuda.get_device_capability": gpu.capability,
        "torch.cuda.current_device": 0,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        "torch._inductor.compile_fx._warn_tf32_disabled": None,
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
    }
    settings = {
        # Padding matmuls takes a stopwatch on the GPU, and folding constants takes its memory.
        "shape_padding": False,
        "joint_graph_constant_folding": False,
        # No real compilation may find these graphs.
        "fx_graph_cache": False,
        "autotune_local_cache": False,
        "compile_threads": 1,
        "use_static_cuda_launcher": False,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, _returning(answer)))
        for interface in (CudaInterface, CudaInterface.Worker):
            stack.enter_context(mock.patch.object(interface, "get_device_properties", _returning(gpu)))
        stack.enter_context(mock.patch.object(CudaInterface, "get_compute_capability", _returning(gpu.target.arch)))
        stack.enter_context(config.patch(settings))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.callback(DeviceProperties.create.cache_clear)
        yield


def _returning(answer) -> Callable:
    return lambda *arguments, **keywords: answer


def generate(
    module: fx.GraphModule,
    stays_on_host: Callable[[fx.Node], bool] = lambda node: False,
    options: dict | None = None,
    gpu: Gpu = H100,
    load: Callable[[str], Callable] | None = None,
) -> Generated:
    """Compiles a graph that was traced on another device. `load` turns Inductor's source into its function `call`."""
    generated = Generated(gpu)

    def compile_to_module(lowering: GraphLowering) -> SimpleNamespace:
        generated.source = lowering.codegen()[0].value
        # torch 2.16 keeps the kernels' sources apart, and 2.11 quotes them in the wrapper's.
        generated.kernels = dict(getattr(lowering.wrapper_code, "kernel_sources", {}))
        for name, function, source in _KERNEL.findall(generated.source):
            generated.kernels[name] = function, source
        for kernel in lowering.scheduler.nodes:
            if not kernel.is_extern():
                generated.moved += _bytes_of(kernel)
        return SimpleNamespace(call=load(generated.source) if load else _cannot_run)

    module = _moved_to_gpu(module)
    with (
        posing_as(gpu),
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.no_grad(),
        mock.patch.object(GraphLowering, "compile_to_module", compile_to_module),
    ):
        examples = []
        for node in module.graph.find_nodes(op="placeholder"):
            like = node.meta["val"]
            device = "cpu" if stays_on_host(node) else CUDA
            examples.append(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device))
        compiled = compile_fx(module, examples, config_patches=options or None)
    if load:
        generated.run = compiled
    return generated


def _cannot_run(arguments: list) -> None:
    raise RuntimeError("This code is for a GPU that is not here.")


def _moved_to_gpu(module: fx.GraphModule) -> fx.GraphModule:
    module = fx.GraphModule(module, deepcopy(module.graph))
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    module.recompile()
    return module


def _bytes_of(kernel) -> int:
    parts = kernel.get_subkernel_nodes() if kernel.is_foreach() else [kernel]
    return sum(part.get_read_write_buffers_sizes() for part in parts)


def build(generated: Generated) -> list[str]:
    """Builds each kernel as Inductor does, with the first of its block sizes, and returns the kernels' names."""
    names = sorted({name for name in generated.launches if name.startswith("triton_")})
    with posing_as(generated.gpu), building_launches(generated.gpu):
        for name in names:
            function, source = generated.kernels[name]
            autotuner = getattr(PyCodeCache.load(source), function)
            binary = autotuner._precompile_config(autotuner.configs[0]).kernel
            # Loading it checks that it fits the GPU.
            binary._init_handles()
    return names
