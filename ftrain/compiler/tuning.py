"""What suits each kind of device. These choices move speed and memory, and results only by rounding."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch


@dataclass(frozen=True)
class Tuning:
    bucket_bytes: int
    """Neighbouring pieces share a collective until their weights reach this size."""
    resident_bytes: int
    """Gathered weights stay for the whole step if all of a rank's fit in this."""
    head_logits: int
    """How many logits exist at once."""
    head_tile: int
    """How many of them one product makes; on a CPU, what stays in cache."""
    exchange: bool = False
    """Build collectives from all-to-all, which gloo runs two to three times as fast as its own."""
    onednn: bool = False
    """Take fp32 products from oneDNN."""


def tuning_for(device: str) -> Tuning:
    if device != "cpu":
        return Tuning(bucket_bytes=32 << 20, resident_bytes=4 << 30, head_logits=1 << 29, head_tile=1 << 29)
    return Tuning(
        bucket_bytes=4 << 20,
        resident_bytes=1 << 30,
        head_logits=1 << 25,
        head_tile=1 << 19,
        exchange=True,
        onednn=_blas_leaves_avx512_idle(),
    )


@cache
def _blas_leaves_avx512_idle() -> bool:
    """MKL uses AVX2 on AMD's processors. Asking the vendor, not a stopwatch, keeps runs repeatable."""
    info = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())
    )
