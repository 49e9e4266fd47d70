"""Tuning of the process when the device is the CPU: the allocator, the threads and the library for products."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from ftrain.core.torch_internals import has_amx

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the kernel, which would fault them in and zero them at each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Returns the heap's free pages to the kernel. Compiling leaves many holes that are too small for tensors."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def share_cores() -> None:
    """Sets the threads' scheduling policy and cores, which makes small collectives on a busy machine 5 times as fast.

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
    """Sends fp32 products to oneDNN on AMD's AVX-512 CPUs, where it is twice as fast as MKL, which keeps to AVX2.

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


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def is_amd_with_avx512() -> bool:
    """Returns whether this is an AMD CPU with AVX-512, on which MKL keeps to AVX2.

    It goes by the vendor and not by a timing, so that a resumed run rounds as it did before.
    """
    info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def onednn_is_faster_and_exact() -> bool:
    """Returns whether oneDNN multiplies faster than MKL here, and still gives full fp32 results."""
    if not is_amd_with_avx512() or has_amx():
        return False
    # If a later oneDNN did round to bf16, this product would lose its last bits.
    x = torch.full((512, 512), 1 + 2.0**-22)
    with _products("bf16"):
        return torch.equal(x @ torch.eye(512), x)


@cache
@fastest_products()
def best_product() -> float:
    """Returns the FLOPs a second of this rank's fastest timed product, which stands in for a published peak."""
    x, seconds = torch.ones(768, 768), []
    for _ in range(5):
        started = time.perf_counter()
        x @ x
        seconds.append(time.perf_counter() - started)
    return 2 * 768**3 / min(seconds)


def host_memory() -> int:
    """Returns the machine's memory in bytes, or the container's limit if that is lower."""
    files = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min([psutil.virtual_memory().total, *limits])
