"""The CPU's backend."""

import logging
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch import Tensor

from ftrain import nn
from ftrain.backends.base import Backend
from ftrain.backends.collectives import Group
from ftrain.backends.cpu import host
from ftrain.backends.cpu.attention import attend_in_blocks
from ftrain.backends.cpu.checks import BLOCKED_ATTENTION, ONEDNN_MATMUL, TILED_HEAD
from ftrain.backends.cpu.head import TILED
from ftrain.backends.cpu.loops import FASTER_LOOPS
from ftrain.backends.cpu.send_receive import BY_SEND_RECEIVE, SendReceiveGroup
from ftrain.backends.fast_kernel import FastKernel
from ftrain.backends.hardware import LOCAL, Hardware
from ftrain.backends.moments import Moment
from ftrain.backends.operators import operator
from ftrain.backends.tables import Lister
from ftrain.core.precision import Precision
from ftrain.core.torch_internals import has_cpp_compiler, onednn_linear
from ftrain.primitives.logits import Scores, plain_scores
from ftrain.primitives.masks import AttentionOptions as AttentionOptions
from ftrain.primitives.masks import attend

_HEAD_ROWS, _FEW_ROWS = 512, 64
# Up to this many logits, a compiled plain loss is faster than the tiled one.
_FEW_LOGITS = 1 << 20


def _few_rows_linear(x: Tensor, weight: Tensor) -> Tensor:
    return onednn_linear(x, weight, None)


# It is wrapped in an operator of our own, since Inductor would otherwise treat the weight as a constant.
few_rows_linear = operator(_few_rows_linear, lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))


@dataclass(frozen=True, kw_only=True)
class Cpu(Backend):
    """The backend for CPUs, with gloo between the ranks."""

    device: str = "cpu"
    is_host: bool = True
    # Many CPUs lack bf16 instructions, and a run should not change with its host.
    precision: str = "fp32"
    bucket_bytes: int = 4 << 20
    resident_bytes: int = 1 << 30
    head_logits: int = 7 << 22
    fill_elements: int = 1 << 16
    has_slow_mkl: bool = field(default_factory=host.is_amd_with_avx512)
    kernels: ClassVar[Sequence[FastKernel]] = (BLOCKED_ATTENTION, TILED_HEAD, ONEDNN_MATMUL)
    """They are made of torch's ordinary operators, so only `ftrain doctor` checks them."""

    def device_count(self) -> int:
        return 1

    def device_name(self, index: int | None) -> str:
        return host.processor_name()

    def total_memory(self, index: int | None) -> int:
        return host.host_memory()

    def compilers(self) -> dict[str, str | None]:
        default = "clang++" if sys.platform == "darwin" else "g++"
        return {"c++": shutil.which(os.environ.get("CXX", default))}

    def take_device(self, local_rank: int | None) -> torch.device:
        return torch.device("cpu")

    def transport(self) -> str:
        return "gloo"

    def settle(self, ranks: int, reshards: bool) -> None:
        if ranks > 1:
            host.share_cores()
        # A model large enough to reshard needs its memory back more than it needs to avoid page faults.
        if not reshards:
            host.keep_freed_memory()
        # Inductor imports this to find torch's headers, and it then warns that a CUDA toolkit has no GPU to go with it.
        logging.getLogger("torch.utils.cpp_extension").addFilter(_is_not_about_cuda)

    def obstacle_to_compiling(self, precision: Precision) -> str | None:
        if has_cpp_compiler():
            return None
        return "No C++ compiler was found, so ftrain trains eagerly, which is slower. Install g++ to compile."

    def after_compiling(self) -> None:
        host.return_freed_memory()

    def computing(self) -> AbstractContextManager:
        return host.fastest_products()

    def group(self, name: str, size: int) -> Group:
        return SendReceiveGroup(name, size)

    def wait(self, transfer: Any, timeout: timedelta) -> None:
        """Waits for a send or a receive, with an explicit timeout, since on gloo these ignore their group's."""
        transfer.wait(timeout)

    def pinned(self, x: Tensor) -> Tensor:
        return x

    def decompositions(self, compiled: bool) -> dict[Any, Callable[..., Any]]:
        return BY_SEND_RECEIVE | (FASTER_LOOPS if compiled else {})

    def decoding_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        """Computes `linear` in decoding, by calling oneDNN directly where that is the faster library.

        For one row, torch's own route to oneDNN reads the weight at two thirds of this speed, and MKL at a third.
        For a few rows, MKL is up to twice as fast with the weight on the left, where it does not repack it.
        """
        matrix, rows = weight.flatten(-inputs).flatten(0, -2), x.flatten(-inputs).to(weight.dtype)
        if weight.dtype == torch.float32 and host.onednn_is_faster_and_exact():
            y = few_rows_linear(rows, matrix)
        elif weight.dtype == torch.float32 and 1 < rows.numel() // rows.shape[-1] <= _FEW_ROWS:
            y = (matrix @ rows.reshape(-1, rows.shape[-1]).T).T.contiguous()
        else:
            return nn.linear(x, weight, bias, inputs=inputs)
        y = y.view(*x.shape[:-inputs], *weight.shape[:-inputs])
        return y if bias is None else y + bias

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions, lister: Lister
    ) -> Tensor:
        # The fused kernel skips little of what a mask hides, and multiplies one head at a time, which suits MKL alone.
        is_slow = self.has_slow_mkl or options.needs_mask(spans, k.shape[1])
        kernel = attend_in_blocks if is_slow and q.dtype == torch.float32 and not options.cap else attend
        return kernel(q, k, v, spans, options)

    def score(
        self, x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, cap: float | None, rows: int, group: Group,
        lister: Lister, compiled: bool,
    ) -> Scores:  # fmt: skip
        if compiled and group.size == 1 and len(x) * len(head) <= _FEW_LOGITS:
            return plain_scores(nn.Logits(x, head, cap=cap).dense(), targets)
        # oneDNN gains from a tile that stays in cache, and MKL from fewer, larger products.
        rows, tile = min(rows, _HEAD_ROWS), min(1024 if self.has_slow_mkl else 16384, len(head))
        return TILED.score(x, head, targets, valid, cap, None, rows, tile, group)

    def moment(self) -> Moment:
        return _Now()

    def gauges(self) -> dict[str, float]:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return dict.fromkeys(("memory_gib", "reserved_gib"), resident / 2**30)

    def hardware(self, ranks: int) -> Hardware:
        """Returns typical figures rather than measured ones, so that every rank of a run makes the same choices."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        tflops = (0.15 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 0.06) * cores / ranks
        return Hardware(
            name=LOCAL,
            device="cpu",
            memory_gib=host.host_memory() / 2**30 / ranks,
            tflops=tflops,
            fp32_tflops=tflops,
            memory_gbps=20 * min(cores, 6) / ranks,
            link_gbps=2.5 * min(1, cores / ranks),
            node=ranks,
            efficiency=1.0,
            attention_efficiency=0.6,
            memory_efficiency=0.8,
            cluster_efficiency=1.0,
            reserved_gib=0.4,
            latency=8e-5 * max(1, ranks / cores),
            call=4e-6 * max(1, ranks / cores),
        )

    def peak_flops(self, precision: Precision) -> float:
        return host.best_product()


def _is_not_about_cuda(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No CUDA runtime is found")


class _Now:
    """A `Moment` on the host's clock."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def since(self, earlier: "_Now") -> float:
        return self._time - earlier._time
