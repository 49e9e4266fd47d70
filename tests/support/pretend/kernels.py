"""The pretend GPU's kernels: each checks what CUDA would, and then runs the CPU's kernel on the same memory."""

import warnings
from functools import cache, partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from ftrain.backends.cuda import Cuda
from tests.support.pretend import memory
from tests.support.pretend.memory import is_on_device
from tests.support.pretend.stream import stream

aten = torch.ops.aten

# The host needs a value from the device, to return it or to size the result.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
_INDEXING = {"index", "_index_put_impl_"}
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex set_.source_Storage_storage_offset"
_COLLECTIVES = {
    "c10d": "allreduce_ broadcast_ send recv_",
    "_c10d_functional": "all_gather_into_tensor all_gather_into_tensor_out reduce_scatter_tensor all_reduce "
    "all_reduce_ all_to_all_single",
}


def launch(operator, definition, arguments, options):
    """Runs `definition` as the one kernel of `operator`. Its own temporaries and waits are not the device's."""
    graph = stream.capturing
    owners = {}

    def on_host(x):
        if is_on_device(x):
            if graph:
                graph.note_use(x)
            view = memory.host_view(x)
            owners[id(view)] = x
            return view
        if isinstance(x, torch.Tensor):
            # A graph keeps the value that a host scalar had, and only the address of pinned memory.
            view = x.clone() if graph and not memory.is_pinned(x) else x
            owners[id(view)] = x
            return view
        return "cpu" if isinstance(x, torch.device) else x

    def on_device(x):
        if not isinstance(x, torch.Tensor):
            return x
        owner = owners.get(id(x))
        if owner is not None and owner.shape == x.shape:
            return owner
        return memory.to_device(x, stream.pool, into=owner)

    host_arguments = _map(on_host, arguments)
    host_options = {name: _map(on_host, x) for name, x in options.items()}
    kernel = partial(definition, *host_arguments, **host_options)
    if graph:
        for written in _written(operator, host_arguments, host_options):
            graph.note_write(written)
    results = kernel()
    if graph:
        graph.add(kernel if operator.namespace != "c10d" else partial(_finished, kernel), results)
    return _map(on_device, results)


def _map(function, x):
    """Like `tree_map` for lists and tuples alone, which is several times as fast."""
    if isinstance(x, list | tuple):
        return type(x)([_map(function, item) for item in x])
    return function(x)


def _written(operator, arguments, options):
    declared = operator._schema.arguments
    given = dict(zip([argument.name for argument in declared], arguments, strict=False)) | options
    written = []
    for argument in declared:
        if argument.alias_info and argument.alias_info.is_write:
            written += tree_leaves(given.get(argument.name))
    return [x for x in written if x is not None and x.numel()]


def _kernel(operator, definition, *arguments, **options):
    name = operator.overloadpacket.__name__
    operands = [*arguments, *options.values()]
    if name in _WAITING:
        stream.wait_for(name)
    if name in _INDEXING:
        _check_indices(name, operands.pop(1))
    _require_one_device(operator, operands)
    if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
        assert stream.capturing or not stream.generator_is_capturing, "The generator believes that it is captured."
    return launch(operator, definition, arguments, options)


def _check_indices(name, indices):
    for index in indices:
        if index is not None and index.is_cpu:
            stream.wait_for("an upload of indices")
        elif index is not None and index.dtype == torch.bool and name == "index":
            stream.wait_for("the size of a selection")


def _require_one_device(operator, operands):
    for operand in operands:
        if isinstance(operand, list | tuple):
            _require_one_device(operator, operand)
        elif isinstance(operand, torch.Tensor) and operand.is_cpu and not _is_by_value(operator, operand):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found the GPU and cpu")


def _is_by_value(operator, x):
    """torch's kernels take a host scalar by value. ftrain's operators also read a flag or a count of shape [1]."""
    return x.numel() == 1 if operator.namespace == "ftrain" else x.ndim == 0


def _torch_kernel(operator, *arguments, **options):
    # A number that torch has wrapped as a tensor arrives as a number, which not every operator takes back.
    wrapped = list(arguments)
    for index in _tensor_positions(operator):
        if index < len(wrapped) and isinstance(wrapped[index], int | float):
            wrapped[index] = torch.tensor(wrapped[index])
    return _kernel(operator, operator, *wrapped, **options)


@cache
def _tensor_positions(operator):
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return []
    return [index for index, argument in enumerate(operator._schema.arguments) if str(argument.type) == "Tensor"]


def _collective(operator, *arguments, **options):
    """Runs over gloo, to its end. Sends and receives are only started, since their peers may come later."""
    results = operator(*arguments, **options)
    if operator.namespace == "_c10d_functional":
        return torch.ops._c10d_functional.wait_tensor(results)
    return results if operator.overloadpacket.__name__ in ("send", "recv_") else _finished(lambda: results)


def _finished(start):
    results = start()
    for result in tree_leaves(results):
        if isinstance(result, torch.ScriptObject):
            dist.Work.unbox(result).wait()
    return results


def _empty(size, stride=None, dtype=None, memory_format=None, **_):
    if stride is None:
        host = torch.empty(size, dtype=dtype, memory_format=memory_format)
    else:
        host = torch.empty_strided(size, stride, dtype=dtype)
    if dtype != torch.bool:
        memory.poison(host.untyped_storage())
    return memory.to_device(host, stream.pool)


def _resize(x, size, memory_format=None):
    if list(x.shape) == list(size):
        return x
    return memory.to_device(torch.empty(size, dtype=x.dtype), stream.pool, into=x)


def _copy(source, target, non_blocking=False):
    for x, what in ((source, "an upload"), (target, "a download")):
        if x.is_cpu and not (non_blocking and memory.is_pinned(x)):
            stream.wait_for(what)
    return launch(aten.copy_.default, aten.copy_.default, (target, source), {})


def _to_copy(x, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(x, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    if non_blocking and target.is_cpu:
        target = memory.pin(target)
    return target.copy_(x, non_blocking)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Stands in for the fused kernels, which keep no scores. torch would give an unknown device its quadratic one."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    if query.shape[-1] != value.shape[-1]:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _grouped_mm(a, b, ends, *_):
    """Refuses what the CUDA kernel does. As on a B200, an empty group's result is not written."""
    for x in (a, b):
        assert x.dtype == torch.bfloat16 and x.numel()
        assert x.data_ptr() % 16 == 0 and max(x.stride()[-2:]) % 8 == 0
    assert ends.dtype == torch.int32
    shape = (len(a), b.shape[2]) if b.ndim == 3 else (len(ends), len(a), b.shape[1])
    result = a.new_full(shape, torch.nan)
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            result[start:end] = a[start:end] @ b[group]
        elif start < end:
            result[group] = a[:, start:end] @ b[start:end]
    return result


def register():
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    fallbacks = _library("_")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    fallbacks.fallback(_torch_kernel, "PrivateUse1")

    kernels = {}
    for operator in _with_generic_decomposition():
        kernels[operator] = partial(_torch_kernel, operator)
    for operator in _operators("aten", _VIEWS):
        kernels[operator] = partial(memory.run_cpu_kernel, operator)
    for namespace, names in _COLLECTIVES.items():
        for operator in _operators(namespace, names):
            kernels[operator] = partial(_kernel, operator, partial(_collective, operator))
    kernels[aten.empty.memory_format] = _empty
    kernels[aten.empty_strided.default] = _empty
    kernels[aten.resize_.default] = _resize
    kernels[aten._copy_from.default] = _copy
    kernels[aten._to_copy.default] = _to_copy
    kernels[aten._grouped_mm.default] = partial(_kernel, aten._grouped_mm.default, _grouped_mm)
    # ftrain's other operators are Python that calls torch, and run as they are.
    for fast_kernel in Cuda.kernels:
        if fast_kernel.needs_triton:
            for operator, definition in fast_kernel.definitions.items():
                kernels[operator] = partial(_kernel, operator, definition)

    for operator, kernel in kernels.items():
        _library(operator.namespace).impl(operator, kernel, "PrivateUse1", allow_override=True)
    _library("aten").impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")


@cache
def _library(namespace):
    return torch.library.Library(namespace, "IMPL")


def _operators(namespace, names):
    for name in names.split():
        packet, _, overload = name.partition(".")
        yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _with_generic_decomposition():
    """Yields the operators that are one kernel on CUDA, but that an unknown device would run in several steps."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not (name.startswith("aten::") and has_kernel(name, "CUDA") and has_kernel(name, "CPU")):
            continue
        if has_kernel(name, "CompositeExplicitAutograd") or has_kernel(name, "CompositeExplicitAutogradNonFunctional"):
            (operator,) = _operators("aten", name.removeprefix("aten::"))
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                yield operator
