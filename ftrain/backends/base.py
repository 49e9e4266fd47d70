"""All that differs by device. These defaults are plain torch on an accelerator; `cpu` and `cuda` improve on them.

A backend's choices move speed and memory, and results only by rounding.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, fx

from ftrain import nn
from ftrain.backends.adding import add_product_
from ftrain.backends.capture import Capturer
from ftrain.backends.collectives import Group
from ftrain.backends.dispatch import DispatchedExperts
from ftrain.backends.experts import AllExperts, Layer
from ftrain.backends.fast_kernel import NOT_NVIDIA, Capability, FastKernel
from ftrain.backends.grouped import LOOPED, GroupedKernel
from ftrain.backends.hardware import LOCAL, Hardware, guessed_hardware
from ftrain.backends.head import HeadKernel
from ftrain.backends.moments import DeviceMoment, Moment
from ftrain.backends.row_head import PLAIN
from ftrain.backends.tables import Lister, RowsWithLoss
from ftrain.core.nodes import aten, value
from ftrain.core.precision import Precision
from ftrain.primitives.logits import Scores
from ftrain.primitives.masks import AttentionOptions, attend

# A smaller product is cheaper to add in a fused loop than through an operator of its own.
_LARGE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The settings, kernels, collectives and measurements of one type of device."""

    device: str
    """The device type of the run's tensors, by torch's name for it."""
    is_host: bool = False
    """Whether the device is the host itself: ranks share it and its memory, and work is done when a call returns."""
    precision: str = "bf16"
    """The precision that "auto" stands for."""
    bucket_bytes: int = 32 << 20
    """The size up to which the weights of neighbouring pieces are put in one bucket, to share collectives."""
    resident_bytes: int = 4 << 30
    """The most bytes of gathered weights that a rank keeps for a whole step. Above it, they are resharded."""
    head_logits: int = 1 << 29
    """The most logits that the head holds at once."""
    fill_elements: int = 1 << 24
    """The number of starting values that are drawn at once."""
    muon_dtype: torch.dtype = torch.float32
    fuses: bool = False
    """Whether to save kernel launches by stacking projections, keeping compute copies and compiling scalar work."""
    redoes_activation: bool = True
    """Whether a feed-forward layer's wide activation is recomputed even without remat, at the cost of a pass."""
    replay_flops: float = 0.0
    """The FLOPs per kernel launch below which the host is the bottleneck, or 0 if steps cannot be captured."""
    capability: Capability = NOT_NVIDIA
    has_triton: bool = False
    """Whether Triton can build kernels for the device."""
    self_checks: bool = False
    """Whether runs check their fast kernels first. A device that is only imagined has nothing to check them on."""
    refused: frozenset[str] = frozenset()
    """The names of the fast kernels that may not be used, since they have not passed the self-check."""
    kernels: ClassVar[Sequence[FastKernel]] = ()
    """The fast kernels of this type of device."""

    # The process

    @classmethod
    def here(cls) -> "Backend":
        """Makes the backend for this machine's device, which it may ask what it can do."""
        return cls()  # type: ignore[call-arg]

    @classmethod
    def of(cls, capability: Capability, **settings: Any) -> "Backend":
        """Makes the backend for a device of this capability, which need not be here."""
        return cls(capability=capability, **settings)

    def device_count(self) -> int:
        return torch.accelerator.device_count()

    def device_name(self, index: int | None) -> str:
        """Returns the model of one of this machine's devices, by default the current one."""
        module = torch.get_device_module(self.device)
        return module.get_device_name(index) if hasattr(module, "get_device_name") else self.device

    def describe_device(self, index: int) -> dict[str, Any]:
        """Returns what `ftrain doctor` shows of one device."""
        return {"name": self.device_name(index), "memory_gib": self.total_memory(index) / 2**30, "capability": None}

    def versions(self) -> dict[str, str | None]:
        """Returns the version of the driver and of each library that kernels depend on besides torch, by its name."""
        return {}

    def compilers(self) -> dict[str, str | None]:
        """Returns the path of each compiler that Inductor needs here, or None for one that is missing."""
        return {}

    def take_device(self, local_rank: int | None) -> torch.device:
        """Selects and returns this process's device. Without a launcher's `local_rank`, it keeps the current one."""
        if local_rank is not None:
            torch.accelerator.set_device_index(local_rank % self.device_count())
        return torch.device(self.device, torch.accelerator.current_device_index())

    def transport(self) -> str:
        """Returns the `backend` argument for torch's `init_process_group`."""
        return f"cpu:gloo,{self.device}:{dist.get_default_backend_for_device(self.device)}"

    def settle(self, ranks: int, reshards: bool) -> None:
        """Sets up the process for training."""

    def obstacle_to_compiling(self, precision: Precision) -> str | None:
        """Returns a message that says why Inductor cannot work here and how to fix that, or None if it can."""
        return None

    def after_compiling(self) -> None:
        """Cleans up after a step in which new graphs were compiled."""

    def computing(self) -> AbstractContextManager:
        """Returns the context that is entered while a step runs."""
        return nullcontext()

    def group(self, name: str, size: int) -> Group:
        """Returns this backend's collectives for the process group called `name`."""
        return Group(name, size)

    def wait(self, transfer: Any, timeout: timedelta) -> None:
        """Waits for a send or a receive. It relies on the group's timeout, since passing one would block the host."""
        transfer.wait()

    def pinned(self, x: Tensor) -> Tensor:
        """Returns a pinned copy of a host tensor, which the device can use while the host goes on to refill `x`."""
        return (x.clone() if x.is_pinned() else x).pin_memory() if x.is_cpu else x

    # Graphs

    def can_use(self, kernel: FastKernel) -> bool:
        """Returns whether a trace may call `kernel`: this device has it, and the self-check has not refused it."""
        if kernel.name in self.refused or (kernel.needs_triton and not self.has_triton):
            return False
        return kernel.runs_on(self.capability)

    def decompositions(self, compiled: bool) -> dict[Any, Callable[..., Any]]:
        """Returns the functions that replace certain operators while a graph is traced."""
        return {}

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        return nn.linear(x, weight, bias, inputs=inputs)

    def decoding_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        """Computes `linear` in decoding, where each row has one token."""
        return nn.linear(x, weight, bias, inputs=inputs)

    def to_fp8(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Rounds `x` to an fp8 format. The result is an operand for `scaled_product`, perhaps in a wider dtype."""
        return x.to(dtype)

    def scaled_product(self, a: Tensor, b: Tensor, scales: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Returns `a @ b.T` times both scales, for contiguous fp8 matrices. This emulation too accumulates in fp32."""
        return ((a.float() @ b.float().T) * (scales[0] * scales[1])).to(dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions, lister: Lister
    ) -> Tensor:
        """Computes what `primitives.masks.attend` does. `lister` gives tables of the documents."""
        return attend(q, k, v, spans, options, self.sdpa)

    def sdpa(self, *arguments: Any, **options: Any) -> Tensor:
        """Computes torch's `scaled_dot_product_attention`, for ftrain's attention and for a model that calls it."""
        return F.scaled_dot_product_attention(*arguments, **options)

    def experts(
        self, x: Tensor, gates: Tensor, choices: Tensor, layers: Sequence[Layer], group: Group | None, compiled: bool
    ) -> Tensor:
        """Computes `ft.nn.experts` on [tokens, width]. With a `group`, `layers` are this rank's experts alone."""
        kernel = self.grouped_kernel(x.dtype).name
        settings = [len(layer) for layer in layers], kernel, group or (compiled and self.fuses)
        weights = (stack for layer in layers for stack in layer)
        return (DispatchedExperts if group else AllExperts).apply(x, gates, choices, settings, *weights)

    def grouped_kernel(self, dtype: torch.dtype) -> GroupedKernel:
        """Returns what multiplies each expert's rows by its matrix."""
        return LOOPED

    def score(
        self, x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, cap: float | None, rows: int, group: Group,
        lister: Lister, compiled: bool,
    ) -> Scores:  # fmt: skip
        """Scores the `valid` rows of `x`, at most `rows` at a time. `HeadTask` describes the arguments."""
        listed = lister(RowsWithLoss())
        return self.head_kernel(x.dtype).score(x, head, targets, valid, cap, listed, rows, len(head), group)

    def head_kernel(self, dtype: torch.dtype) -> HeadKernel:
        return PLAIN

    def accumulator_for(self, matmul: fx.Node) -> Any:
        """Returns an operator that adds a node's result to an fp32 total, or None if a separate addition is as fast.

        The operator takes the total, the node's arguments, and `is_first`, which `adding` describes.
        """
        if matmul.target is not aten.mm.default:
            return None
        result = value(matmul)
        return add_product_ if result.dtype == torch.float32 and result.numel() >= _LARGE else None

    def rewrite_piece(self, graph: fx.Graph) -> None:
        """Changes a piece's forward and backward pass in place. Every node keeps its value."""

    def fuse(self, graph: fx.Graph) -> None:
        """Merges operators of a forward or a backward graph in place. Its inputs and outputs stay as they are."""

    def update_options(self) -> dict[str, Any]:
        """Returns Inductor's options for the optimizer's graphs."""
        return {}

    # Replay

    def capturer(self) -> Capturer | None:
        """Returns what captures this device's work as graphs, or None if it has no graphs."""
        return None

    # Measuring

    def moment(self) -> Moment:
        """Marks the present point in the device's work, for timing."""
        return DeviceMoment(self.device)

    def gauges(self) -> dict[str, float]:
        """Returns this rank's peak allocated and reserved memory in GiB, for the log."""
        peaks = torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()
        return {"memory_gib": peaks[0] / 2**30, "reserved_gib": peaks[1] / 2**30}

    def utilization(self) -> float | None:
        """Returns the share of the time for which the device is busy, or None if that is unknown."""
        return None

    def free_memory(self) -> int:
        """Returns the bytes of device memory that are free, not counting those that torch has reserved."""
        return torch.get_device_module(self.device).mem_get_info()[0]

    def total_memory(self, index: int | None) -> int:
        """Returns the bytes of memory of one device, by default the current one."""
        return torch.get_device_module(self.device).get_device_properties(index).total_memory

    def hardware(self, ranks: int) -> Hardware:
        """Returns the speeds and memory that one rank has, when `ranks` ranks run on this machine."""
        memory = self.total_memory(None) / 2**30
        like = self.known_hardware() or guessed_hardware(memory, self.capability)
        return replace(like, name=LOCAL, device=self.device, memory_gib=memory, node=self.device_count())

    def known_hardware(self) -> Hardware | None:
        """Returns the published figures of this device, or None if it is not in `KNOWN`."""
        return None

    def peak_flops(self, precision: Precision) -> float | None:
        """Returns the device's peak FLOPs a second, against which MFU is measured, or None if it is unknown."""
        known = self.known_hardware()
        return known.peak(precision) if known else None

    def nsight(self) -> AbstractContextManager | None:
        """Returns a context whose work Nsight Systems captures, or None if it cannot on this device."""
        return None
