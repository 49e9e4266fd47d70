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
    head_rows: int = 1 << 30
    head_tile: int = 1 << 30
    """The most rows and tokens of the vocabulary in one product."""
    few_logits: int = 0
    """Up to this many, a compiled plain loss is faster than the tiled one."""
    own_loops: bool = False
    """Rewrite the operators from which Inductor makes slow loops."""
    swaps: bool = False
    """Build collectives from sends and receives, which gloo runs several times as fast as its own."""
    own_attention: bool = False
    """Where a mask is needed, attend with batched products in fp32, instead of torch's fused kernel."""
    slow_fused_attention: bool = False
    """Do so without a mask, too."""
    sparse_attention: bool = False
    """Where a mask is needed and the step is compiled, attend with FlexAttention."""


@cache
def is_amd_with_avx512() -> bool:
    """There, MKL keeps to AVX2. The vendor decides, and not a stopwatch, so that a resumed run rounds as before."""
    info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def tuning_for(device: str) -> Tuning:
    if device != "cpu":
        return Tuning(
            bucket_bytes=32 << 20,
            resident_bytes=4 << 30,
            head_logits=1 << 29,
            sparse_attention=device == "cuda",
        )
    return Tuning(
        bucket_bytes=4 << 20,
        resident_bytes=1 << 30,
        head_logits=7 << 22,
        head_rows=512,
        # oneDNN gains from a tile that stays in cache, and MKL from fewer, larger products.
        head_tile=1024 if is_amd_with_avx512() else 16384,
        few_logits=1 << 20,
        own_loops=True,
        swaps=True,
        own_attention=True,
        # The fused kernel multiplies one head at a time, which suits MKL alone.
        slow_fused_attention=is_amd_with_avx512(),
    )
