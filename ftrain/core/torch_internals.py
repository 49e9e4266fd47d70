"""Every private torch name that ftrain uses. A new torch release can break this file alone."""

from collections.abc import Callable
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
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["VALUE_DEPENDENT", "FakeTensorMode", "TorchDispatchMode", "collectives", "pytree"]

VALUE_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)

collectives: Any = torch.ops._c10d_functional


def mutates(operator: Any) -> bool:
    """Returns whether an operator changes one of its arguments in place."""
    return hasattr(operator, "_schema") and operator._schema.is_mutable


def version(x: Tensor) -> int:
    """Returns the version counter of `x`, which grows whenever `x` is changed in place."""
    return x._version


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, with one kernel launch for each pair of dtypes.

    The tensors are grouped first, since torch copies a list of mixed dtypes one tensor at a time.
    """
    kinds: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        these = kinds.setdefault((target.dtype, source.dtype), ([], []))
        these[0].append(target)
        these[1].append(source)
    for these in kinds.values():
        torch._foreach_copy_(*these)


def clone_each(tensors: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    copies = [torch.empty_like(x, dtype=dtype) for x in tensors]
    copy_each(copies, tensors)
    return copies


def zero_each(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, q_edges: Tensor, k_edges: Tensor, most_q: int, most_k: int, window: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Runs FlashAttention's variable-length kernel as torch's `varlen_attn` does. Returns the output and log-sum-exp.

    torch offers the gradient only through autograd, which is why this function and `flash_backward` exist.
    """
    return torch.ops.aten._flash_attention_forward(
        q, k, v, q_edges, k_edges, most_q, most_k, 0.0, window == (-1, 0), False,
        window_size_left=window[0], window_size_right=window[1],
    )[:2]  # fmt: skip


def flash_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v, given dy, q, k, v, `flash_forward`'s results and its other arguments."""
    *given, window = arguments
    # The state of a generator, which only dropout reads.
    unused = torch.empty(2, dtype=torch.uint64, device=given[0].device)
    return torch.ops.aten._flash_attention_backward(
        *given, 0.0, window == (-1, 0), unused, unused, window_size_left=window[0], window_size_right=window[1]
    )


def softmax_backward(gradient: Tensor, softmax: Tensor) -> Tensor:
    """Returns the gradient of a softmax's input, which it writes over `gradient`."""
    return torch._softmax_backward_data(gradient, softmax, -1, softmax.dtype, grad_input=gradient)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def set_timeout(group: torch.distributed.ProcessGroup, timeout: timedelta) -> None:
    # The public name is new, and where it exists, the private one warns.
    public = getattr(torch.distributed, "set_timeout", None)
    (public or torch.distributed.distributed_c10d._set_pg_timeout)(timeout, group)


def cpu_timeout(group: torch.distributed.ProcessGroup) -> timedelta:
    """Returns a group's gloo timeout. gloo applies it only to collectives, so sends and receives must be given it."""
    return group._get_backend(torch.device("cpu")).options._timeout


def start_fake_process_group(size: int) -> None:
    """Makes this process rank 0 of a group of `size` ranks whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


def forget_meshes() -> None:
    """Clears DTensor's caches, which would mistake a new mesh for an equal one whose process groups are gone."""
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()


def end_abandoned_pool(device: int, pool: Any) -> bool:
    """Ends and releases the allocator's use of `pool` for a failed capture. Returns False if torch has ended it.

    torch 2.11 does not, and its allocator then never again gives cached memory back (pytorch pull request 180395).
    """
    try:
        torch._C._cuda_endAllocateToPool(device, pool)
    except RuntimeError:
        return False
    torch._C._cuda_releasePool(device, pool)
    return True


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def backend_named(name: str) -> Callable[..., Any]:
    """Returns the torch.compile backend called `name`."""
    return torch._dynamo.lookup_backend(name)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return True
