"""Writes safetensors files as a stream, which the library cannot: it wants a path and all tensors at once."""

import json
from collections.abc import Mapping, Sequence
from math import prod

import torch
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def header(tensors: Mapping[str, tuple[Sequence[int], torch.dtype]]) -> bytes:
    """Returns the safetensors header for tensors of these shapes and dtypes, whose bytes must follow in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (shape, dtype) in tensors.items():
        stop = start + prod(shape) * dtype.itemsize
        entries[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def raw(tensor: Tensor) -> memoryview:
    """Returns the bytes of a contiguous CPU tensor, without copying them."""
    return tensor.view(-1).view(torch.uint8).numpy().data
