"""The machine and the process, when the device is the CPU: the allocator, the threads, and who multiplies."""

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
def is_amd_with_avx512() -> bool:
    """There, MKL keeps to AVX2. The vendor decides, and not a stopwatch, so that a resumed run rounds as before."""
    info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def onednn_is_faster_and_exact() -> bool:
    if not is_amd_with_avx512() or has_amx():
        return False
    # Should a later oneDNN take the permission, the last bits would not survive.
    x = torch.full((512, 512), 1 + 2.0**-22)
    with _products("bf16"):
        return torch.equal(x @ torch.eye(512), x)


@cache
@fastest_products()
def best_product() -> float:
    """The operations a second of this rank's fastest product, which stands in for a published peak."""
    x, seconds = torch.ones(768, 768), []
    for _ in range(5):
        started = time.perf_counter()
        x @ x
        seconds.append(time.perf_counter() - started)
    return 2 * 768**3 / min(seconds)


def host_memory() -> int:
    """The machine's bytes, or the container's if they are fewer."""
    files = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min([psutil.virtual_memory().total, *limits])
