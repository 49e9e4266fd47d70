"""The backend for NVIDIA's GPUs."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from math import prod
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from ftrain.backends.base import Backend
from ftrain.backends.capture import Capturer
from ftrain.backends.cuda import graphs, products, sums
from ftrain.backends.cuda.attention import attend_by_edges
from ftrain.backends.hardware import KNOWN, Hardware
from ftrain.backends.head import HeadKernel
from ftrain.backends.row_head import by_rows
from ftrain.backends.tables import Lister
from ftrain.optim.orthogonal import orthogonalize, orthogonalize_in
from ftrain.primitives.masks import AttentionOptions as AttentionOptions
from ftrain.primitives.masks import attend

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
# A slice of a card has fewer processors, and the PCIe and NVL cards have other speeds.
_CARDS = (
    ("A100-SXM4-80GB", 108, KNOWN["a100"]),
    ("A100-SXM4-40GB", 108, replace(KNOWN["a100"], memory_gbps=1555)),
    ("H100( 80GB HBM3)?", 132, KNOWN["h100"]),
    ("H200", 132, KNOWN["h200"]),
)


def _triton_softmax(*arguments: Any) -> None:
    # Triton is not there on every machine that imports this.
    from ftrain.backends.cuda.softmax import softmax

    softmax(*arguments)


TRITON = HeadKernel("triton", partial(by_rows, _triton_softmax, products.add_wide_product_))


@dataclass(frozen=True, kw_only=True)
class Cuda(Backend):
    """The backend for NVIDIA's GPUs. Its defaults are an H100's, and `here` adapts them to this machine's GPU."""

    device: str = "cuda"
    muon_dtype: torch.dtype = torch.bfloat16
    fuses: bool = True
    redoes_activation: bool = False
    # About 100 microseconds of an H100's products; a launch takes the host up to 36 microseconds.
    replay_flops: float = 6e10
    capability: tuple[int, int] = (9, 0)

    @classmethod
    def here(cls) -> "Cuda":
        # ROCm also calls itself "cuda", and its capabilities mean other things.
        capability = (0, 0) if torch.version.hip else torch.cuda.get_device_capability()
        return Cuda(capability=capability, precision="bf16" if torch.cuda.is_bf16_supported(False) else "fp32")

    @property
    def _has_ampere_kernels(self) -> bool:
        """Whether the GPU has FlashAttention, and 16-bit products with fp32 results."""
        return self.capability >= (8, 0)

    def settle(self, ranks: int, reshards: bool) -> None:
        # Neither of Inductor's warnings helps: full fp32 is intended, and a user cannot change how a softmax is summed.
        warnings.filterwarnings("ignore", r"TensorFloat32 tensor cores|\s*Online softmax is disabled")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        outputs = weight.shape[:-inputs]
        if bias is None or bias.shape != outputs or bias.dtype != weight.dtype:
            return super().linear(x, weight, bias, inputs)
        matrix = weight.reshape(prod(outputs), -1)
        y = torch.addmm(bias.flatten(), x.reshape(-1, matrix.shape[1]).to(weight.dtype), matrix.T)
        return y.view(*x.shape[:-inputs], *outputs)

    def scaled_product(self, a: Tensor, b: Tensor, scales: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if self.capability >= (8, 9) and all(size % 16 == 0 for size in (*a.shape, *b.shape)):
            return products.scaled_product(a, b, *scales, dtype)
        return super().scaled_product(a, b, scales, dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions, lister: Lister
    ) -> Tensor:
        if self._has_ampere_kernels and options.needs_mask(spans, k.shape[1]):
            y = attend_by_edges(q, k, v, spans, options, lister)
            if y is not None:
                return y
        # As a slice of a stacked product, v would keep the queries and keys from before their rotation alive.
        v = v.contiguous() if q.is_contiguous() else v
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            return attend(q, k, v, spans, options)

    @property
    def has_grouped_kernel(self) -> bool:
        return self.capability[0] in (9, 10)

    def head_kernel(self, compiled: bool) -> HeadKernel:
        """Returns the Triton head only for compiled runs, since eager runs may lack the C compiler that it needs."""
        return TRITON if compiled and self._has_ampere_kernels else super().head_kernel(compiled)

    def product_adder(self, product: Tensor) -> Any:
        return products.add_wide_product_ if self.wide_product(product) else super().product_adder(product)

    def wide_product(self, product: Tensor) -> Any:
        return products.wide_product if product.itemsize == 2 and self._has_ampere_kernels else None

    def rewrite_piece(self, graph: fx.Graph) -> None:
        products.sum_in_epilogues(graph)
        sums.sum_each_row_first(graph)

    def update_options(self) -> dict[str, Any]:
        """Returns options that let independent kernels, such as those of different tensors, share a launch."""
        return {"combo_kernels": True}

    def capturer(self) -> Capturer:
        return graphs.capturer()

    def utilization(self) -> float | None:
        # NVML has errors of its own, and no answer for a part of a GPU.
        with suppress(Exception):
            return torch.cuda.utilization() / 100 if find_spec("pynvml") else None
        return None

    def known_hardware(self) -> Hardware | None:
        card = torch.cuda.get_device_properties(None)
        for pattern, processors, hardware in _CARDS:
            if re.fullmatch(f"(NVIDIA )?{pattern}", card.name) and card.multi_processor_count == processors:
                return hardware
        return None

    @contextmanager
    def nsight(self) -> Iterator[None]:
        with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
            yield


orthogonalize.register_kernel("cuda", partial(orthogonalize_in, Cuda.muon_dtype))
