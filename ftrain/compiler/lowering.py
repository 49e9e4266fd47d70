"""The interpreter under which a piece is traced. Each primitive's "lower" rule gives its form on this rank."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ftrain.backends.collectives import Group
from ftrain.backends.tables import Listed, Lister, Table
from ftrain.compiler.fp8 import fp8_linear
from ftrain.compiler.graph import Source
from ftrain.compiler.stacks import Stacker
from ftrain.compiler.tensor_parallel import TensorParallel
from ftrain.core import tree
from ftrain.core.nodes import because
from ftrain.core.placements import REPLICATED, placement_of
from ftrain.core.primitive import Interpreter, Primitive
from ftrain.core.torch_internals import pytree, version
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan


@dataclass(frozen=True)
class TraceContext:
    """What a rank's graphs need to know of the other ranks, and of how they will be run."""

    tp: DeviceMesh | None = None
    cp: Group | None = None
    cp_index: int = 0
    ep: Group | None = None
    pp: DeviceMesh | None = None
    """The ranks that share the head, if the plan has them do that."""
    compiled: bool = False
    has_tables: bool = True
    """Whether kernels may ask the host for tables of the batch (see `backends/tables.py`)."""

    @property
    def axes(self) -> dict[str, str]:
        """The mesh axis of each process group that is not tp's, by the group's name."""
        return {group.name: axis for axis, group in (("cp", self.cp), ("ep", self.ep)) if group}


@dataclass(frozen=True)
class IdRange:
    """The ids that a batch's tensor may hold, since a piece looks them up: those below `limit`, and perhaps -100."""

    limit: int
    may_be_ignored: bool


class TableOf(NamedTuple):
    """A table that the host must make of one of the batch's leaves, for each microbatch."""

    leaf: int
    table: Table


class _Gather(torch.autograd.Function):
    """An all-gather over cp or ep, whose gradient is a reduce-scatter in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, cause: str) -> Tensor:
        ctx.group, ctx.cause = group, cause
        return group.start_all_gather(x)()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with because(f"the gradient of {ctx.cause}"):
            return ctx.group.start_reduce_scatter(gradient.float())(), None, None


class Lowering(Interpreter):
    """The interpreter that runs each primitive's "lower" rule, and gives those rules the mesh and the backend.

    It also records what a piece needs of its batch: ids in range, and tables. With `gathers_all`, every tensor outside
    a primitive is plain and replicated, so that any code works as in one process.
    """

    roles: ClassVar[Sequence[str]] = ("lower",)
    hoists: ClassVar[bool] = False
    """Whether all that depends on the weights alone, or on the batch alone, is taken out of the piece's graph."""

    def __init__(
        self, plan: Plan, context: TraceContext, tp: TensorParallel, batch: Tree, stacker: Stacker,
        gathers_all: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.plan, self.context, self.tp, self.backend = plan, context, tp, plan.backend
        self.batch, self.stacker, self.gathers_all, self.is_compiled = batch, stacker, gathers_all, context.compiled
        self.id_ranges: list[tuple[int, IdRange]] = []
        self.placeholders: dict[Source, Tensor] = {}
        """The empty tensors that rules have asked for, which become inputs of the graphs."""
        self.own_experts: dict[int, Tensor] = {}
        """This ep rank's part of each stack of experts, by the id of the whole stack that the piece sees."""
        self._leaves = {id(x): (index, version(x)) for index, x in enumerate(tree.leaves(batch))}

    def primitive(self, primitive: Primitive, arguments: Mapping[str, Any]) -> Any:
        if (rule := self.rule_for(primitive)) is None:
            with self:
                return primitive.definition(**arguments)
        with self.because(primitive.name):
            result = rule(self, **arguments)
        return self.whole(result) if self.gathers_all else result

    def operator(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.gathers_all:
            args, kwargs = self.whole((args, kwargs))
        kernel = self.backend.sdpa if func is F.scaled_dot_product_attention else func
        with self.because(f"torch's {getattr(func, '__name__', 'operator').strip('_')}"):
            return kernel(*args, **kwargs)

    def because(self, cause: str) -> AbstractContextManager[None]:
        """Labels the collectives made in the block, and those of their gradients, for `inspect-sharding`."""
        self.tp.cause = cause
        return because(cause)

    def whole(self, values: Any) -> Any:
        """Returns `values` with each DTensor replaced by a plain copy of the full tensor."""
        with self.because("a piece that tp cannot split"):
            return pytree.tree_map_only(DTensor, lambda x: self.tp.local(x, REPLICATED).clone(), values)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        """Computes `linear` on local tensors. A weight that the model has widened, as a router's, stays wide."""
        if self.plan.precision.fp8_products and weight.dtype == self.plan.precision.compute:
            return fp8_linear(self.backend, x, weight, bias, inputs)
        return self.backend.linear(x, weight, bias, inputs)

    def all_experts(self, own: Tensor) -> Tensor:
        """Returns a whole stack of experts from this ep rank's. The gather is dropped unless something reads it."""
        assert self.context.ep is not None
        tp, cause = self.tp, "experts that are used outside ft.nn.experts"
        split = REPLICATED if placement_of(own) == Shard(0) else placement_of(own)
        with self.because(cause):
            every = _Gather.apply(tp.local(own, split), self.context.ep, cause).flatten(0, 1)
            whole = tp.placed(every, split, (len(every), *own.shape[1:]))
        self.own_experts[id(whole)] = own
        return whole

    def spans(self, length: int) -> list[range]:
        """Returns this cp rank's positions in a row of `length`."""
        return self.plan.spans(length, self.context.cp_index)

    def whole_row(self, x: Tensor) -> Tensor:
        """All-gathers [batch, seq, ...] over cp, and returns it with all positions in order."""
        return whole_row(self.plan, self.context.cp, x)

    def own_positions(self, x: Tensor, dim: int) -> Tensor:
        """Returns this cp rank's positions of `x`, which has all positions along `dim`."""
        return torch.cat([x.narrow(dim, span.start, len(span)) for span in self.spans(x.shape[dim])], dim)

    def require_ids(self, ids: Tensor, limit: int, may_be_ignored: bool) -> None:
        """Has the host check these ids before each step, if they are one of the batch's tensors."""
        if (leaf := self._leaf(ids)) is not None:
            self.id_ranges.append((leaf, IdRange(limit, may_be_ignored)))

    def lister(self, x: Tensor | None) -> Lister:
        """Returns the function by which a kernel asks for tables of `x`. Only the batch's own integers have any."""

        def listed(table: Table) -> Listed | None:
            if x is None or (leaf := self._leaf(x)) is None or x.is_floating_point() or not self.context.has_tables:
                return None
            shape = (len(x), x.shape[1] * self.plan.mesh.cp) if table.reads_whole_rows else tuple(x.shape)
            entries = self.placeholder(("tables", TableOf(leaf, table)), table.shape(shape), table.dtype, x.device)
            return Listed(entries, self.placeholder(("counts", TableOf(leaf, table)), (1,), torch.int64, "cpu"))

        return listed

    def placeholder(self, source: Source, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
        """Returns a tensor that stands for a further input of the graphs, which the runtime finds at `source`."""
        if source not in self.placeholders:
            self.placeholders[source] = torch.empty(tuple(shape), dtype=dtype, device=device)
        return self.placeholders[source]

    def _leaf(self, x: Tensor) -> int | None:
        """Returns the index of `x` among the batch's tensors, or None if it is not one or was changed in place."""
        index, original = self._leaves.get(id(x), (None, None))
        return index if version(x) == original else None

    @staticmethod
    def finish(graph: fx.Graph) -> None:
        """Changes the piece's trace in place, before it is cut."""


def whole_row(plan: Plan, cp: Group | None, x: Tensor) -> Tensor:
    """All-gathers [batch, seq, ...] over cp, and returns it with all positions in order."""
    if cp is None:
        return x
    length = x.shape[1] * plan.mesh.cp
    parts: dict[int, Tensor] = {}
    for index, share in enumerate(_Gather.apply(x, cp, "attention")):
        spans = plan.spans(length, index)
        parts |= dict(zip((span.start for span in spans), share.chunk(len(spans), 1), strict=True))
    return torch.cat([parts[start] for start in sorted(parts)], 1)
