"""Settings of the process that matter when the device is the CPU: its allocator, its threads, and who multiplies."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psutil
import torch

from ftrain.compiler.tuning import is_amd_with_avx512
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


@cache
def share_cores() -> None:
    """Makes a small collective on a busy machine five times as quick.

    gloo's network thread, when it wakes, takes the core from the thread whose lock it then spins on; under the
    batch policy it waits its turn. Where the ranks' threads fill the cores exactly, each rank also keeps to its own.
    """
    if not hasattr(os, "SCHED_BATCH"):
        return
    cores, threads = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
    is_full = "LOCAL_RANK" in os.environ and int(os.environ.get("LOCAL_WORLD_SIZE", 0)) * threads == len(cores)
    for thread in psutil.Process().threads():
        # A thread may have ended, and a sandbox may forbid it.
        with suppress(OSError):
            if os.sched_getscheduler(thread.id) == os.SCHED_OTHER:
                os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))
            if is_full:
                os.sched_setaffinity(thread.id, cores[int(os.environ["LOCAL_RANK"]) * threads :][:threads])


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
    if not is_amd_with_avx512() or has_amx():
        return False
    # Should a later oneDNN take the permission, the last bits would not survive.
    x = torch.full((512, 512), 1 + 2.0**-22)
    with _products("bf16"):
        return torch.equal(x @ torch.eye(512), x)
