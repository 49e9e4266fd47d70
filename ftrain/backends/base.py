"""All that differs by device. These defaults are plain torch on an accelerator; `cpu` and `cuda` improve on them.

A backend's choices move speed and memory, and results only by rounding.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, fx

from ftrain import nn
from ftrain.backends.adding import add_product_
from ftrain.backends.collectives import Group
from ftrain.backends.hardware import KNOWN, LOCAL, Hardware
from ftrain.backends.head import HeadKernel
from ftrain.backends.row_head import PLAIN
from ftrain.backends.tables import Lister, RowsWithLoss
from ftrain.core.precision import Precision
from ftrain.primitives.logits import Scores
from ftrain.primitives.masks import AttentionOptions as AttentionOptions
from ftrain.primitives.masks import attend

# A smaller product is cheaper to add in a fused loop than through an operator of its own.
_LARGE = 1 << 16


class Moment(Protocol):
    """When the device gets to a point, which on an accelerator is later than when the host does."""

    def since(self, earlier: Any) -> float:
        """Seconds. It waits for the device."""


class Recording(Protocol):
    def replay(self) -> None:
        """Does the recorded work again, on the same memory, with no Python in between."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    device: str
    """torch's name for the kind of device on which tensors lie."""
    is_host: bool = False
    """Whether the device is the host itself: ranks share it and its memory, and work is done when a call returns."""
    precision: str = "bf16"
    """What "auto" means."""
    bucket_bytes: int = 32 << 20
    """Neighbouring pieces share a collective until their weights reach this size."""
    resident_bytes: int = 4 << 30
    """Gathered weights stay for the whole step if all of a rank's fit in this."""
    head_logits: int = 1 << 29
    """How many logits exist at once."""
    fill_elements: int = 1 << 24
    """How many starting values are drawn at once."""
    muon_dtype: torch.dtype = torch.float32
    fuses: bool = False
    """Whether to trade simplicity for launches: stacked projections, kept compute copies, compiled scalars."""
    redoes_activation: bool = True
    """Whether a feed-forward layer's wide activation is made again even without remat, which costs a pass over it."""
    replay_flops: float = 0.0
    """With fewer operations than this for each launch, the host is the limit. 0 if steps cannot be recorded."""

    # The process

    @classmethod
    def here(cls) -> "Backend":
        """Makes the backend for this machine's device, which it may ask what it can do."""
        return cls()  # type: ignore[call-arg]

    def device_count(self) -> int:
        return torch.accelerator.device_count()

    def take_device(self, local_rank: int | None) -> torch.device:
        """This process's device. Without a launcher's `local_rank`, it stays the current one."""
        if local_rank is not None:
            torch.accelerator.set_device_index(local_rank % self.device_count())
        return torch.device(self.device, torch.accelerator.current_device_index())

    def transport(self) -> str:
        """The `backend` argument of torch's process group."""
        return f"cpu:gloo,{self.device}:{dist.get_default_backend_for_device(self.device)}"

    def settle(self, ranks: int, reshards: bool) -> None:
        """Sets up the process for training."""

    def obstacle_to_compiling(self) -> str | None:
        """Why Inductor cannot work here, with the mend."""
        return None

    def after_compiling(self) -> None: ...

    def computing(self) -> AbstractContextManager:
        """Holds while a step runs."""
        return nullcontext()

    def group(self, name: str, size: int) -> Group:
        return Group(name, size)

    def wait(self, transfer: Any, timeout: timedelta) -> None:
        """For a send or a receive. The group has the timeout; one given here would block the host."""
        transfer.wait()

    def pinned(self, x: Tensor) -> Tensor:
        """A copy that the device can read and write while the host goes on, and perhaps refills `x`."""
        return (x.clone() if x.is_pinned() else x).pin_memory() if x.is_cpu else x

    # Graphs

    def decompositions(self, compiled: bool) -> dict[Any, Callable[..., Any]]:
        """Replacements for operators, made while tracing."""
        return {}

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        return nn.linear(x, weight, bias, inputs=inputs)

    def row_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        """`linear` of one token, in decoding."""
        return nn.linear(x, weight, bias, inputs=inputs)

    def scaled_product(self, a: Tensor, b: Tensor, scales: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """`a @ b.T` of two contiguous fp8 matrices, times both scales. This emulation also accumulates in fp32."""
        return ((a.float() @ b.float().T) * (scales[0] * scales[1])).to(dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions, lister: Lister
    ) -> Tensor:
        """Computes what `primitives.masks.attend` does. `lister` gives tables of the documents."""
        return attend(q, k, v, spans, options)

    def score(
        self, x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, cap: float | None, rows: int, group: Group,
        lister: Lister, compiled: bool,
    ) -> Scores:  # fmt: skip
        """Scores the `valid` rows of `x`, at most `rows` at a time. `HeadTask` describes the arguments."""
        listed = lister(RowsWithLoss())
        return self.head_kernel(compiled).score(x, head, targets, valid, cap, listed, rows, len(head), group)

    def head_kernel(self, compiled: bool) -> HeadKernel:
        return PLAIN

    def product_adder(self, product: Tensor) -> Any:
        """An operator of (total, a, b) that adds such a product to an fp32 total as it is made, if that pays."""
        return add_product_ if product.dtype == torch.float32 and product.numel() >= _LARGE else None

    def wide_product(self, product: Tensor) -> Any:
        """An operator of (a, b) that gives such a product in fp32, if there is one that spares a cast."""
        return None

    def rewrite_piece(self, graph: fx.Graph) -> None:
        """Changes a piece's forward and backward pass in place. Every node keeps its value."""

    def update_options(self) -> dict[str, Any]:
        """Inductor's options for the optimizer's graphs."""
        return {}

    # Replay

    def has_room_to_record(self) -> bool:
        return True

    def record(self, work: Callable[[], None]) -> Recording:
        """Notes what `work` asks of the device, and runs none of it. Recordings share their scratch memory."""
        raise NotImplementedError

    def drop_recordings(self) -> None:
        """Ends them all, which must come before their process groups end."""

    # Measuring

    def moment(self) -> Moment:
        return _Event(self.device)

    def gauges(self) -> dict[str, float]:
        """This rank's peaks of memory, for the log."""
        peaks = torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()
        return {"memory_gib": peaks[0] / 2**30, "reserved_gib": peaks[1] / 2**30}

    def utilization(self) -> float | None:
        return None

    def free_memory(self) -> int:
        """The bytes that torch has not yet taken."""
        return torch.get_device_module(self.device).mem_get_info()[0]

    def hardware(self, ranks: int) -> Hardware:
        """The figures of one of `ranks` ranks on this machine."""
        memory = torch.get_device_module(self.device).get_device_properties(0).total_memory / 2**30
        like = self.known_hardware() or KNOWN["a100"]
        return replace(like, name=LOCAL, device=self.device, memory_gib=memory, node=self.device_count())

    def known_hardware(self) -> Hardware | None:
        return None

    def peak_flops(self, precision: Precision) -> float | None:
        """What MFU is a share of."""
        known = self.known_hardware()
        return known.peak(precision) if known else None

    def nsight(self) -> AbstractContextManager | None:
        """A window that Nsight Systems captures, if it can."""
        return None


class _Event:
    def __init__(self, device: str) -> None:
        self._event = torch.Event(device, enable_timing=True)
        self._event.record()

    def since(self, earlier: "_Event") -> float:
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1e3
