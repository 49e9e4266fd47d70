"""Importing this makes Triton's interpreter compute as a GPU does, and faster. Without the interpreter it does nothing.

As it comes, the interpreter truncates to bf16, does arithmetic on the bits of bf16 as if they were integers, has no
libdevice, cannot add through a tensor descriptor, and reduces one element at a time.
"""

import inspect
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

# numpy lacks these formats, so the interpreter holds their bits in integers.
_HELD_AS_BITS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_UNLIKE_TORCH = {
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
    "finitef": torch.isfinite,
    "nearbyint": torch.round,
    "rint": torch.round,
    "add_rn": torch.add,
    "mul_rn": torch.mul,
    "div_rn": torch.div,
    "sqrt_rn": torch.sqrt,
    "fast_expf": torch.exp,
    "fast_dividef": torch.div,
}


def _widened(handle):
    """Returns a handle with the same values, in a format that numpy can compute in."""
    dtype = _HELD_AS_BITS.get(handle.dtype.scalar)
    if dtype is None:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(dtype)
    return TensorHandle(values.float().numpy(), tl.float32)


def _rounded(values, dtype):
    """Returns a handle of `values` in a format that numpy lacks. A GPU rounds to nearest, and saturates in fp8."""
    target = _HELD_AS_BITS[dtype]
    values = torch.from_numpy(np.array(values, np.float32))
    if target.itemsize == 1:
        values = values.clamp(torch.finfo(target).min, torch.finfo(target).max)
    bits = torch.uint8 if target.itemsize == 1 else torch.uint16
    return TensorHandle(values.to(target).view(bits).numpy(), dtype)


def _cast(builder, handle, dtype, rounding_mode=None):
    values = _widened(handle).data
    if dtype.scalar in _HELD_AS_BITS:
        return _rounded(values, dtype.scalar)
    return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)


def _binary_op(builder, left, right, operation, original=InterpreterBuilder.binary_op):
    if left.dtype.scalar not in _HELD_AS_BITS:
        return original(builder, left, right, operation)
    values = operation(_widened(left).data, _widened(right).data)
    return TensorHandle(values, tl.int1) if values.dtype == bool else _rounded(values, left.dtype.scalar)


def _dot(builder, a, b, *arguments, original=InterpreterBuilder.create_dot):
    return original(builder, _widened(a), _widened(b), *arguments)


def _descriptor_add(builder, kind, descriptor, handle, indices):
    assert kind.name == "ADD"
    pointers, mask = descriptor.materialize_pointers(indices)
    builder.create_atomic_rmw(ir.ATOMIC_OP.FADD, pointers, handle, mask, ir.MEM_SEMANTIC.RELAXED, None)


def _bf16_constant(builder, value):
    return _rounded([value], tl.bfloat16)


def _reduce_by_halves(reduction, tensors):
    """Combines whole halves at a time, as a GPU's threads do. A block's sizes are powers of two."""
    tensors, axis = reduction.unravel(tensors, reduction.axis)
    dtypes = [tensor.dtype for tensor in tensors]
    arrays = [tensor.handle.data for tensor in tensors]
    while arrays[0].shape[axis] > 1:
        firsts = []
        seconds = []
        for array, dtype in zip(arrays, dtypes, strict=True):
            first, second = np.split(array, 2, axis)
            firsts.append(reduction.to_tensor(first, dtype))
            seconds.append(reduction.to_tensor(second, dtype))
        combined = reduction.combine_fn.rewrite()(*firsts, *seconds)
        arrays = [tensor.handle.data for tensor in (combined if isinstance(combined, tuple) else [combined])]
    if not reduction.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    return [reduction.to_tensor(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def _call_libdevice(name, *arguments):
    function = _UNLIKE_TORCH.get(name) or getattr(torch, name, None)
    if function is None:
        raise NotImplementedError(f"libdevice.{name} needs a definition in {__file__}")
    tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
    values = function(*[torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors]).numpy()
    dtype = tl.int1 if values.dtype == bool else tensors[0].dtype
    handle = TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(handle, tl.block_type(dtype, list(values.shape)) if is_block else dtype)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    original(tensor, scope)
    # Triton 3.6 calls int() on an array of one element, which numpy refuses since 2.4. Loop bounds need it.
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


if triton.knobs.runtime.interpret:
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.binary_op = _binary_op
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_descriptor_reduce = _descriptor_add
    InterpreterBuilder.get_bf16 = _bf16_constant
    # As Inductor builds its kernels: they assert that indices are in bounds, and do not check each sum for overflow.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(debug=True, sanitize_overflow=False)
    ReduceOps.generic_reduce = _reduce_by_halves
    interpreter._patch_lang_tensor = _patch_tensor
    for _name, _stub in inspect.getmembers(libdevice, inspect.isfunction):
        setattr(libdevice, _name, partial(_call_libdevice, _name))
