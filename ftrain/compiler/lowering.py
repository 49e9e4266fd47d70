"""Stands in for the primitives while a piece is traced, and gives each its form on this rank."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.backends.collectives import Group
from ftrain.backends.tables import Listed, Table
from ftrain.compiler.fp8 import fp8_linear
from ftrain.compiler.stacks import Projection, Stack
from ftrain.compiler.tensor_parallel import REPLICATED, TensorParallel
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import IGNORED
from ftrain.core.nodes import because
from ftrain.core.torch_internals import version
from ftrain.plan.plan import Plan
from ftrain.plan.sharding import STORAGE


@dataclass(frozen=True)
class TraceContext:
    """What a rank's graphs need to know of the world."""

    tp: DeviceMesh | None = None
    cp: Group | None = None
    cp_index: int = 0
    compiled: bool = False
    has_tables: bool = True
    """Whether the host can describe the batch to the kernels."""


@dataclass(frozen=True)
class IdRange:
    """What the values of a batch's tensor must be, since a piece looks them up."""

    limit: int
    may_be_ignored: bool


class TableOf(NamedTuple):
    """A table that the host must make of one of the batch's leaves, for each microbatch."""

    leaf: int
    table: Table


class Fused(NamedTuple):
    """A stack of projections, with its local weights and biases."""

    stack: Stack
    weights: Tensor
    biases: Tensor | None


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.start_all_gather(x)()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with because("the gradient of attention"):
            return ctx.group.start_reduce_scatter(gradient.float())(), None


class Lowering(TorchFunctionMode):
    """It notes what the piece asks of its `batch` and `weights`: ids in range, tables, and projections."""

    def __init__(
        self, plan: Plan, context: TraceContext, tp: TensorParallel, batch: Sequence[Tensor], weights: Sequence[Tensor],
        fused: Sequence[Fused],
    ) -> None:  # fmt: skip
        super().__init__()
        self.plan, self.context, self.tp, self.backend = plan, context, tp, plan.backend
        self.id_ranges: list[tuple[int, IdRange]] = []
        self.tables: dict[TableOf, Listed] = {}
        self.projections: list[Projection] = []
        self._leaves = {id(x): (index, version(x)) for index, x in enumerate(batch)}
        self._weights = {id(x): index for index, x in enumerate(weights)}
        self._fused = {index: each for each in fused for index in each.stack.members}
        self._products: dict[Hashable, Sequence[Tensor]] = {}
        # Operands are told apart by their ids, which must not be reused meanwhile.
        self._operands: list[Tensor] = []
        self._linear = partial(fp8_linear, self.backend) if plan.precision.fp8_products else self.backend.linear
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
        index, operand = self._weights.get(id(weight)), (id(x), version(x), weight.shape[-inputs:])
        self._operands.append(x)
        has_own_bias = bias is None or (id(bias) in self._weights and bias.shape == weight.shape[:-inputs])
        if index is None or not has_own_bias or not self.tp.splits_outputs(weight, bias, inputs):
            return self.tp.linear(self._linear, x, weight, bias, inputs)
        self.projections.append(Projection(operand, index, self._weights.get(id(bias))))
        if (fused := self._fused.get(index)) is None:
            return self.tp.linear(self._linear, x, weight, bias, inputs)
        stack, columns = fused.stack, prod(weight.shape[-inputs:])
        if (operand, stack) not in self._products:
            y = self._linear(self.tp.shared(x).flatten(-inputs), fused.weights.view(-1, columns), fused.biases, 1)
            self._products[operand, stack] = y.split([size // columns for size in stack.sizes], -1)
        at = stack.members.index(index)
        part = self._products[operand, stack][at].unflatten(-1, stack.shapes[at][:-inputs])
        return self.tp.projected(part, x, weight, inputs)

    def embedding(self, ids: Tensor, table: Tensor) -> Tensor:
        self._require(ids, IdRange(len(table), may_be_ignored=False))
        # A compiled lookup would count a negative id from the end; past the end, it fails.
        return self.tp.embedding(nn.embedding, torch.where(ids < 0, len(table), ids), table)

    def positions(self, x: Tensor, limit: int | None = None, documents: Tensor | None = None) -> Tensor:
        length = x.shape[1] * self.plan.mesh.cp
        numbers = None if documents is None else self._whole_row(self.tp.unwrap(documents, REPLICATED))
        every = nn.positions(torch.empty(0, length, device=x.device), limit, numbers)
        return torch.cat([every[..., s.start : s.stop] for s in self.plan.spans(length, self.context.cp_index)], -1)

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
            spans = self.plan.spans(q.shape[1] * self.plan.mesh.cp, self.context.cp_index)
            numbers = None if documents is None else self._whole_row(self.tp.unwrap(documents, REPLICATED))
            lister = partial(self._list, documents if documents is None or documents.shape == q.shape[:2] else None)
            return self.backend.attention(
                q, self._whole_row(k), self._whole_row(v), spans, causal, window, numbers, lister
            )

        return self.tp.attention(kernel, q, k, v)

    def cross_entropy(self, x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        self._require(targets, IdRange(len(head), may_be_ignored=True))
        ids = self.tp.unwrap(targets, REPLICATED).flatten()
        valid, lister = ids != IGNORED, partial(self._list, targets)

        def kernel(x: Tensor, part: Tensor, first: int, ranks: int) -> Tensor:
            # By the whole vocabulary, since ranks with unequal parts must cut the rows alike.
            rows = min(1 << max(1, self.backend.head_logits * ranks // len(head)).bit_length() - 1, len(ids))
            group = Group(self.context.tp.get_group().group_name if self.context.tp else "", ranks)
            x = x.flatten(0, -2).to(part.dtype)
            return self.backend.cross_entropy(x, part, ids - first, valid, rows, group, lister, self.context.compiled)

        return self.tp.head(kernel, x, head), valid.sum()

    def classify(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        self._require(targets, IdRange(logits.shape[-1], may_be_ignored=True))
        total, *counts = nn.classify(self.tp.local(logits, REPLICATED), self.tp.unwrap(targets, REPLICATED))
        return self.tp.placed(total, REPLICATED, ()), *counts  # type: ignore[return-value]

    def _leaf(self, x: Tensor | None) -> int | None:
        """Its place in the batch, if it is one of the batch's tensors and still holds what the host has."""
        index, original = self._leaves.get(id(x), (None, None))
        return index if x is not None and version(x) == original else None

    def _require(self, ids: Tensor, allowed: IdRange) -> None:
        if (leaf := self._leaf(ids)) is not None:
            self.id_ranges.append((leaf, allowed))

    def _list(self, x: Tensor | None, table: Table) -> Listed | None:
        """The table's tensors are placeholders here, and become inputs of the graphs."""
        if x is None or (leaf := self._leaf(x)) is None or x.is_floating_point() or not self.context.has_tables:
            return None
        if (wanted := TableOf(leaf, table)) not in self.tables:
            shape = (len(x), x.shape[1] * self.plan.mesh.cp) if table.reads_whole_rows else tuple(x.shape)
            entries = torch.empty(table.shape(shape), dtype=table.dtype, device=x.device)
            self.tables[wanted] = Listed(entries, torch.empty(1, dtype=torch.int64, device="cpu"))
        return self.tables[wanted]

    def _whole_row(self, x: Tensor) -> Tensor:
        return whole_row(self.plan, self.context.cp, x)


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
