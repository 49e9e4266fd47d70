"""Settings of the process that matter when the device is the CPU: its allocator, and who multiplies."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ftrain.core.torch_internals import has_amx

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    """glibc returns each large block to the kernel, which must then fault in and zero it at every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Compiling leaves the heap full of holes that are too small for tensors, and would stay resident."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def fastest_products() -> Iterator[None]:
    """On AMD's AVX-512 processors, oneDNN multiplies twice as fast as MKL, which keeps to AVX2 there.

    torch sends fp32 products to oneDNN only if it is allowed to round them to bf16. oneDNN does that on
    AMX alone, so without AMX the permission changes the library and not the precision.
    """
    with _products("bf16" if onednn_is_faster_and_exact() else None):
        yield


@contextmanager
def _products(precision: str | None) -> Iterator[None]:
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    settings.fp32_precision = precision or before
    try:
        yield
    finally:
        settings.fp32_precision = before


@cache
def onednn_is_faster_and_exact() -> bool:
    # The vendor decides, and not a stopwatch, so that a resumed run rounds as the first did.
    info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())
    if not is_amd or torch.backends.cpu.get_cpu_capability() != "AVX512" or has_amx():
        return False
    # Should a later oneDNN take the permission, the last bits would not survive.
    x = torch.full((512, 512), 1 + 2.0**-22)
    with _products("bf16"):
        return torch.equal(x @ torch.eye(512), x)
