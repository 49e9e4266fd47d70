"""Stands in for the primitives while a piece is traced, and gives each its form on this rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.compiler.graph import because
from ftrain.compiler.kernels import collectives
from ftrain.compiler.kernels.attention import attend_in_blocks
from ftrain.compiler.kernels.collectives import Group
from ftrain.compiler.kernels.fp8 import Fp8Linear
from ftrain.compiler.kernels.head import HeadLosses, HeadOptions
from ftrain.compiler.kernels.loops import FASTER_LOOPS
from ftrain.compiler.kernels.sparse_attention import attend_sparsely, suits_flex
from ftrain.compiler.kernels.swapping import swapping
from ftrain.compiler.plan import Plan
from ftrain.compiler.rules import STORAGE
from ftrain.compiler.tensor_parallel import WHOLE, TensorParallel
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import IGNORED
from ftrain.nn.attention import attend, needs_mask

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class Site:
    """What a rank's graphs need to know of the world."""

    tp: DeviceMesh | None = None
    cp: Group | None = None
    cp_index: int = 0
    compiled: bool = False


@dataclass(frozen=True)
class IdRange:
    """What the values of a batch's tensor must be, since a piece looks them up."""

    limit: int
    may_be_ignored: bool


def decompositions(plan: Plan, site: Site) -> dict[Any, Callable[..., Any]]:
    swaps = swapping() if plan.tuning.swaps else {}
    return swaps | (FASTER_LOOPS if plan.tuning.own_loops and site.compiled else {})


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return collectives.start_gather(x, group)()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with because("the gradient of attention"):
            return collectives.start_scatter(gradient.float(), ctx.group)(), None


class Lowering(TorchFunctionMode):
    def __init__(self, plan: Plan, site: Site) -> None:
        super().__init__()
        self.plan, self.site = plan, site
        self.tp = TensorParallel(site.tp, plan.sharding.tp_axes)
        self.lookups: list[tuple[Tensor, IdRange]] = []
        self._rules: Mapping[Any, Callable[..., Any]] = {
            nn.constrain: self.constrain,
            nn.linear: self.linear,
            nn.embedding: self.embedding,
            nn.positions: self.positions,
            nn.attention: self.attention,
            nn.cross_entropy: self.cross_entropy,
            nn.classify: self.classify,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "an operator")
        name += f"({args[1]!r})" if func is nn.constrain and len(args) > 1 else ""
        self.tp.cause = name
        with because(name if func in self._rules else f"DTensor, unasked, for {name}"):
            return self._rules.get(func, func)(*args, **(kwargs or {}))

    def constrain(self, x: Tensor, axes: str) -> Tensor:
        known = {"batch", "seq", "_", *STORAGE, *(a for each in self.plan.tensors.values() for a in each.param.axes)}
        for axis in sorted(set(axes.split()) - known):
            raise UserError(f'{unknown("axis in constrain", axis, known)} An axis that no Param has is "_".')
        return self.tp.constrain(nn.constrain(x, axes), axes.split())

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, inputs: int = 1) -> Tensor:
        kernel = _fp8_linear if self.plan.precision.fp8_products else nn.linear
        return self.tp.linear(kernel, x, weight, bias, inputs)

    def embedding(self, ids: Tensor, table: Tensor) -> Tensor:
        self.lookups.append((ids, IdRange(len(table), may_be_ignored=False)))
        # A compiled lookup would count a negative id from the end; past the end, it fails.
        return self.tp.embedding(nn.embedding, torch.where(ids < 0, len(table), ids), table)

    def positions(self, x: Tensor, limit: int | None = None, documents: Tensor | None = None) -> Tensor:
        length = x.shape[1] * self.plan.mesh.cp
        numbers = None if documents is None else self._whole_row(self.tp.unwrap(documents, WHOLE))
        every = nn.positions(torch.empty(0, length, device=x.device), limit, numbers)
        return torch.cat([every[..., s.start : s.stop] for s in self.plan.spans(length, self.site.cp_index)], -1)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = True,
        window: int | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            spans = self.plan.spans(q.shape[1] * self.plan.mesh.cp, self.site.cp_index)
            numbers = None if documents is None else self._whole_row(self.tp.unwrap(documents, WHOLE))
            k, v = self._whole_row(k), self._whole_row(v)
            tuning, rest = self.plan.tuning, (causal, window, numbers)
            is_masked = needs_mask(spans, k.shape[1], *rest)
            if tuning.own_attention and q.dtype == torch.float32 and (is_masked or tuning.slow_fused_attention):
                return attend_in_blocks(q, k, v, spans, *rest)
            is_sparse = tuning.sparse_attention and self.site.compiled and is_masked
            with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
                return (attend_sparsely if is_sparse and suits_flex(q, k, v) else attend)(q, k, v, spans, *rest)

        return self.tp.attention(kernel, q, k, v)

    def cross_entropy(self, x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        self.lookups.append((targets, IdRange(len(head), may_be_ignored=True)))
        tuning, ids = self.plan.tuning, self.tp.unwrap(targets, WHOLE).flatten()
        valid = ids != IGNORED

        def kernel(x: Tensor, part: Tensor, first: int, ranks: int) -> Tensor:
            if self.site.compiled and ranks == 1 and len(ids) * len(head) <= tuning.few_logits:
                return nn.cross_entropy(x, part, ids)[0]
            rows = min(
                1 << max(1, tuning.head_logits * ranks // len(head)).bit_length() - 1, len(ids), tuning.head_rows
            )
            fused = self.site.compiled and self.plan.device != "cpu"
            # Tiles of a round width keep the products aligned, whatever the size of the vocabulary.
            tile = min(tuning.head_tile, len(part) if self.plan.device == "cpu" else len(part) // 128 * 128 or 128)
            options = HeadOptions(rows, tile, tuning.swaps, ranks, fused)
            group = self.site.tp.get_group().group_name if self.site.tp else ""
            x = x.flatten(0, -2).to(part.dtype)
            losses = HeadLosses.apply(x, part, ids - first, valid, [int(each) for each in options], group)
            return torch.where(valid, losses, 0).sum()

        return self.tp.head(kernel, x, head), valid.sum()

    def classify(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        self.lookups.append((targets, IdRange(logits.shape[-1], may_be_ignored=True)))
        total, *counts = nn.classify(self.tp.local(logits, WHOLE), self.tp.unwrap(targets, WHOLE))
        return self.tp.placed(total, WHOLE, ()), *counts  # type: ignore[return-value]

    def _whole_row(self, x: Tensor) -> Tensor:
        return whole_row(self.plan, self.site.cp, x)


def whole_row(plan: Plan, cp: Group | None, x: Tensor) -> Tensor:
    """[batch, seq, ...] from every cp rank, in the order of positions."""
    if cp is None:
        return x
    length = x.shape[1] * plan.mesh.cp
    parts: dict[int, Tensor] = {}
    for index, share in enumerate(_GatherRows.apply(x, cp)):
        spans = plan.spans(length, index)
        parts |= dict(zip((span.start for span in spans), share.chunk(len(spans), 1), strict=True))
    return torch.cat([parts[start] for start in sorted(parts)], 1)


def _fp8_linear(x: Tensor, weight: Tensor, inputs: int) -> Tensor:
    columns = prod(weight.shape[-inputs:])
    as_matrix = partial(torch.reshape, shape=(-1, columns))
    y = Fp8Linear.apply(as_matrix(x.to(weight.dtype)), as_matrix(weight))
    return y.reshape(*x.shape[:-inputs], *weight.shape[:-inputs])
