"""Every private torch name that ftrain uses. A new torch release can break this file alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils import _pytree as pytree

__all__ = ["VALUE_DEPENDENT", "FakeTensorMode", "collectives", "pytree"]

VALUE_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)

_PLAIN_DISPATCH = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

collectives: Any = torch.ops._c10d_functional


def mutates(operator: Any) -> bool:
    return hasattr(operator, "_schema") and operator._schema.is_mutable


@contextmanager
def as_if_called_directly() -> Iterator[None]:
    """A graph's first run reaches our operators with most of the dispatcher off, which autograd and Dynamo need."""
    with torch._C._ForceDispatchKeyGuard(*_PLAIN_DISPATCH):
        yield


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def softmax_backward(gradient: Tensor, softmax: Tensor) -> Tensor:
    return torch._softmax_backward_data(gradient, softmax, -1, softmax.dtype, grad_input=gradient)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def scaled_product(a: Tensor, b: Tensor, scales: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(a, b, scales[0], scales[1], out_dtype=dtype)


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def set_timeout(group: torch.distributed.ProcessGroup, timeout: timedelta) -> None:
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def cpu_timeout(group: torch.distributed.ProcessGroup) -> timedelta:
    """gloo applies `set_timeout` to its collectives alone; a wait for a send or a receive must be given it."""
    return group._get_backend(torch.device("cpu")).options._timeout


def start_fake_process_group(size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


def forget_meshes() -> None:
    """DTensor's caches take a new mesh for an equal one whose process groups are gone."""
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def backend_named(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return True
