"""The backend for NVIDIA's GPUs, and for AMD's through ROCm."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from math import prod
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ftrain.backends.adding import add_product_
from ftrain.backends.base import Backend
from ftrain.backends.capture import Capturer
from ftrain.backends.cuda import block_attention, epilogues, fused_matmuls, graphs, grouped, products, sums, toolchain
from ftrain.backends.cuda.attention import attend_by_edges
from ftrain.backends.cuda.head import TRITON_SOFTMAX, softmax_rows_
from ftrain.backends.cuda.matmul_checks import ACCUMULATING_FP8_MATMUL, ACCUMULATING_MATMUL, FP8_MATMUL, SUMMED_MATMULS
from ftrain.backends.cuda.sdpa import CUDNN_ATTENTION, efficient_attention, flash_takes, kernels_allowed
from ftrain.backends.cuda.varlen_check import FLASH_VARLEN
from ftrain.backends.fast_kernel import NOT_NVIDIA, Capability, FastKernel
from ftrain.backends.grouped import GroupedKernel
from ftrain.backends.hardware import KNOWN, Hardware, has_bf16
from ftrain.backends.head import HeadKernel
from ftrain.backends.row_head import plain_softmax, row_kernel
from ftrain.backends.tables import Lister
from ftrain.core.nodes import aten, value
from ftrain.core.precision import Precision
from ftrain.optim.orthogonal import orthogonalize, orthogonalize_in
from ftrain.primitives.masks import AttentionOptions as AttentionOptions

# A slice of a card has fewer processors, and the PCIe and NVL cards have other speeds.
_CARDS = (
    ("A100-SXM4-80GB", 108, KNOWN["a100"]),
    ("A100-SXM4-40GB", 108, replace(KNOWN["a100"], memory_gbps=1555)),
    ("H100( 80GB HBM3)?", 132, KNOWN["h100"]),
    ("H200", 132, KNOWN["h200"]),
    ("B200", 148, KNOWN["b200"]),
    ("(Tesla )?T4", 40, KNOWN["t4"]),
    ("L4", 58, KNOWN["l4"]),
    ("L40S", 142, KNOWN["l40s"]),
    ("GeForce RTX 3090", 82, KNOWN["rtx3090"]),
    ("GeForce RTX 4090", 128, KNOWN["rtx4090"]),
    ("GeForce RTX 5090", 170, KNOWN["rtx5090"]),
)


@dataclass(frozen=True, kw_only=True)
class Cuda(Backend):
    """The backend for GPUs. Its defaults are an H100's; `of` adapts them to another GPU, and `here` to this one."""

    device: str = "cuda"
    muon_dtype: torch.dtype = torch.bfloat16
    fuses: bool = True
    redoes_activation: bool = False
    # About 100 microseconds of an H100's products; a launch takes the host up to 36 microseconds.
    replay_flops: float = 6e10
    least_fused: int = 5 << 20
    """The fewest elements of a matmul that our own kernel takes. Fewer would leave processors without a tile."""
    capability: Capability = (9, 0)
    has_triton: bool = True
    kernels: ClassVar[Sequence[FastKernel]] = (
        block_attention.BLOCK_ATTENTION,
        FLASH_VARLEN,
        CUDNN_ATTENTION,
        grouped.TORCH_GROUPED_GEMM,
        grouped.TRITON_GROUPED_GEMM,
        grouped.ACCUMULATING_GROUPED_GEMM,
        TRITON_SOFTMAX,
        ACCUMULATING_MATMUL,
        SUMMED_MATMULS,
        fused_matmuls.THIN_SUMMED_MATMULS,
        fused_matmuls.ACTIVATED_MATMUL,
        fused_matmuls.ACTIVATION_GRADIENT_MATMUL,
        FP8_MATMUL,
        ACCUMULATING_FP8_MATMUL,
    )

    @classmethod
    def here(cls) -> Backend:
        capability = _capability_here()
        return cls.of(capability, has_triton=toolchain.obstacle_to_triton(capability) is None, self_checks=True)

    @classmethod
    def of(cls, capability: Capability, **settings: Any) -> Backend:
        defaults: dict[str, Any] = {"muon_dtype": _muon_dtype(capability)}
        if not has_bf16(capability):
            # Tensor cores came with capability 7.0. Without them, fp16 would be no faster.
            defaults["precision"] = "fp16" if capability >= (7, 0) else "fp32"
        return cls(capability=capability, **(defaults | settings))

    def describe_device(self, index: int) -> dict[str, Any]:
        gpu = torch.cuda.get_device_properties(index)
        capability = gpu.gcnArchName if torch.version.hip else f"{gpu.major}.{gpu.minor}"
        return super().describe_device(index) | {"capability": capability}

    def versions(self) -> dict[str, str | None]:
        return toolchain.versions()

    def compilers(self) -> dict[str, str | None]:
        return {"c": toolchain.c_compiler()}

    def _is_native(self, dtype: torch.dtype) -> bool:
        """Returns whether the GPU computes in `dtype` itself. torch emulates bf16, but only in its simpler kernels."""
        return dtype != torch.bfloat16 or has_bf16(self.capability)

    def obstacle_to_compiling(self, precision: Precision) -> str | None:
        if not self.has_triton:
            return toolchain.obstacle_to_triton(self.capability)
        if self._is_native(precision.compute):
            return None
        return (
            f"This GPU only emulates bf16, so ftrain runs {precision.name} eagerly, and several times more slowly. "
            f'Leave the precision at "auto", which is {self.precision} here.'
        )

    def computing(self) -> AbstractContextManager:
        """Keeps torch from choosing cuDNN's attention, which it would do with masks too, except where `sdpa` asks."""
        return kernels_allowed(cudnn=False)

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

    def to_fp8(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if FP8_MATMUL.runs_on(self.capability):
            return super().to_fp8(x, dtype)
        # Triton has no fp8 types for this GPU, so no kernel of Inductor's may see one.
        return products.rounded_to_fp8(x, dtype)

    def scaled_product(self, a: Tensor, b: Tensor, scales: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if self.can_use(FP8_MATMUL) and all(size % 16 == 0 for size in (*a.shape, *b.shape)):
            return products.scaled_product(a, b, *scales, dtype)
        return super().scaled_product(a, b, scales, dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions, lister: Lister
    ) -> Tensor:
        needs_mask = options.needs_mask(spans, k.shape[1])
        if needs_mask and self.can_use(block_attention.BLOCK_ATTENTION) and block_attention.takes(q, k, v, options):
            return block_attention.attend_by_blocks(q, k, v, spans, options)
        if needs_mask and self.can_use(FLASH_VARLEN) and flash_takes(self.capability, q.dtype, q.shape[3]):
            y = attend_by_edges(q, k, v, spans, options, lister)
            if y is not None:
                return y
        # As a slice of a stacked product, v would keep the queries and keys from before their rotation alive.
        v = v.contiguous() if q.is_contiguous() else v
        return super().attention(q, k, v, spans, options, lister)

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        options["is_causal"] = is_causal
        if dropout_p:
            options["dropout_p"] = dropout_p
        suits_flash = flash_takes(self.capability, query.dtype, query.shape[-1]) and value.shape[-1] == key.shape[-1]
        # cuDNN takes masks too, but can then give gradients that are NaN.
        if attn_mask is None and suits_flash:
            with kernels_allowed(cudnn=self.can_use(CUDNN_ATTENTION)):
                return F.scaled_dot_product_attention(query, key, value, **options)
        dtype = query.dtype if self._is_native(query.dtype) else torch.float32
        return efficient_attention(query, key, value, attn_mask, dtype, **options)

    def grouped_kernel(self, dtype: torch.dtype) -> GroupedKernel:
        if dtype == torch.bfloat16 and self.can_use(grouped.TORCH_GROUPED_GEMM):
            return grouped.TORCH
        if dtype.itemsize == 2 and self.can_use(grouped.TRITON_GROUPED_GEMM):
            return grouped.TRITON
        return super().grouped_kernel(dtype)

    def head_kernel(self, dtype: torch.dtype) -> HeadKernel:
        softmax = softmax_rows_ if self.can_use(TRITON_SOFTMAX) and self._is_native(dtype) else plain_softmax
        accumulates = self._widens(ACCUMULATING_MATMUL, dtype)
        return row_kernel(softmax, products.add_wide_product_ if accumulates else add_product_)

    def accumulator_for(self, matmul: fx.Node) -> Any:
        if matmul.target is aten.mm.default and self._widens(ACCUMULATING_MATMUL, value(matmul).dtype):
            return products.add_wide_product_
        is_large_fp8 = matmul.target is products.scaled_product and value(matmul).numel() >= self.least_fused
        if is_large_fp8 and self.can_use(ACCUMULATING_FP8_MATMUL):
            return products.add_scaled_matmul_
        is_grouped = matmul.target in (grouped.TORCH.outer, grouped.TRITON.outer)
        if is_grouped and self.can_use(grouped.ACCUMULATING_GROUPED_GEMM):
            return grouped.add_grouped_outer_
        return super().accumulator_for(matmul)

    def _widens(self, matmul: FastKernel, dtype: torch.dtype) -> bool:
        """Returns whether `matmul` can give fp32 results of operands in `dtype`."""
        return dtype.itemsize == 2 and self._is_native(dtype) and self.can_use(matmul)

    def rewrite_piece(self, graph: fx.Graph) -> None:
        if self.can_use(SUMMED_MATMULS):
            products.sum_in_epilogues(graph)
        sums.sum_each_row_first(graph)

    def fuse(self, graph: fx.Graph) -> None:
        # The gradients come first, since they are told by their use of the forward pass's activation.
        if self.can_use(fused_matmuls.ACTIVATION_GRADIENT_MATMUL):
            epilogues.fuse_activation_gradients(graph, self.least_fused)
        if self.can_use(fused_matmuls.ACTIVATED_MATMUL):
            epilogues.fuse_activations(graph, self.least_fused)
        if self.can_use(fused_matmuls.THIN_SUMMED_MATMULS):
            epilogues.fuse_thin_matmuls(graph, self.least_fused)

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


def _capability_here() -> Capability:
    # ROCm also calls itself "cuda", and its capabilities mean other things.
    return NOT_NVIDIA if torch.version.hip else torch.cuda.get_device_capability()


def _muon_dtype(capability: Capability) -> torch.dtype:
    return torch.bfloat16 if has_bf16(capability) else torch.float32


@orthogonalize.register_kernel("cuda")
def _orthogonalize(*arguments: Any) -> list[Tensor]:
    return orthogonalize_in(_muon_dtype(_capability_here()), *arguments)
