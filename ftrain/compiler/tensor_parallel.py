"""The primitives on DTensors of the tp axis: each moves its operands, then works on local tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ftrain.core.box import Box
from ftrain.core.nodes import because
from ftrain.plan.mesh import leaves_a_rank_empty

REPLICATED, PARTIAL = Replicate(), Partial()

if torch.__version__ < "2.13":
    # The gradient of cumsum needs it.
    register_sharding(torch.ops.aten.flip.default)(lambda x, dims: [([REPLICATED], [REPLICATED, None])])


def as_dtensor(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """With the whole shape stated, shards may be uneven."""
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    # DTensor takes the shape () for none, and would go by the empty tensor that another stage has.
    local = local if len(shape) or local.numel() else local.new_empty(())
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def placement_of(x: Tensor) -> Placement:
    return x.placements[0] if isinstance(x, DTensor) else REPLICATED


def settled(placement: Placement) -> Placement:
    """Where the gradient of a tensor lies: that of a sum goes whole to each of its terms."""
    return REPLICATED if placement.is_partial() else placement


class _Convert(torch.autograd.Function):
    """DTensor's own conversions differ between releases in where they put a gradient, so it is stated."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, there: Callable[[Any], Tensor], back: Callable[[Any], Tensor], cause: str
    ) -> Tensor:
        ctx.back, ctx.cause = back, cause
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        with because(f"the gradient of {ctx.cause}"):
            return ctx.back(gradient), None, None, None


class TensorParallel:
    """With no mesh there is one tp rank, every tensor is plain, and each method reduces to its kernel."""

    def __init__(self, mesh: DeviceMesh | None, axes: Sequence[str]) -> None:
        self.mesh, self.axes = mesh, axes
        self.size, self.index = (mesh.size(), mesh.get_local_rank()) if mesh else (1, 0)
        self.cause = ""
        self._shared: dict[int, tuple[Tensor, Tensor]] = {}

    def box(self, shape: Sequence[int], placement: Placement) -> Box:
        box = Box.whole(shape)
        return box.chunk(placement.dim, self.size, self.index) if isinstance(placement, Shard) else box

    def wrap(self, local: Tensor, placement: Placement, shape: Sequence[int]) -> Tensor:
        return as_dtensor(local.contiguous(), self.mesh, [placement], shape) if self.mesh else local

    def unwrap(self, x: Tensor, placement: Placement) -> Tensor:
        if self.mesh is None:
            return x
        placed = x if isinstance(x, DTensor) else as_dtensor(x, self.mesh, [REPLICATED], x.shape)
        return placed.redistribute(placements=[placement]).to_local()

    def local(self, x: Tensor, placement: Placement, gradient: Placement | None = None, defer: bool = False) -> Tensor:
        """`x` moved to `placement`, as a plain tensor whose gradient lies at `gradient`.

        That gradient returns to where `x` was, unless `defer` leaves it to be summed once a step.
        """
        if self.mesh is None:
            return x

        def back(local: Tensor) -> Tensor:
            found: Any = self.wrap(local, gradient or placement, x.shape)
            return found if defer else found.redistribute(placements=[settled(placement_of(x))])

        return _Convert.apply(x, lambda x: self.unwrap(x, placement), back, self.cause)

    def placed(self, local: Tensor, placement: Placement, shape: Sequence[int]) -> Tensor:
        if self.mesh is None:
            return local
        return _Convert.apply(
            local, lambda x: self.wrap(x, placement, shape), lambda dy: self.unwrap(dy, settled(placement)), self.cause
        )

    def shared(self, x: Tensor) -> Tensor:
        """All of `x`, for ranks that each do part of the work. All its users share one gather and one sum."""
        if id(x) not in self._shared:
            self._shared[id(x)] = x, self.local(x, REPLICATED, PARTIAL)
        return self._shared[id(x)][1]

    def constrain(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        dims = (axes.index(axis) for axis in self.axes if axis in axes)
        dim = next((dim for dim in dims if not leaves_a_rank_empty(x.shape[dim], self.size)), None)
        placement = REPLICATED if dim is None else Shard(dim)
        return self.placed(self.local(x, placement), placement, x.shape)

    def linear(
        self, kernel: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int
    ) -> Tensor:
        rows, outputs, split = x.ndim - inputs, weight.ndim - inputs, placement_of(weight)
        lies: Placement
        bias_at: tuple[Placement, Placement]  # The bias, and its gradient.
        if isinstance(split, Shard) and split.dim < outputs:
            operand, lies, bias_at = self.shared(x), Shard(rows + split.dim), (split, split)
        elif isinstance(split, Shard):
            operand, lies, bias_at = (
                self.local(x, Shard(rows + split.dim - outputs)),
                PARTIAL,
                (REPLICATED, PARTIAL),
            )
        else:
            own = placement_of(x)
            lies = own if isinstance(own, Shard) and own.dim < rows else REPLICATED
            operand, split, bias_at = (
                self.local(x, lies),
                REPLICATED,
                (REPLICATED, REPLICATED if lies == REPLICATED else PARTIAL),
            )
        matrix = self.local(weight, split, split if isinstance(split, Shard) else bias_at[1], defer=True)
        if bias is not None:
            bias = self.local(bias, bias_at[0], bias_at[1], defer=True)
            bias = bias / self.size if lies == PARTIAL else bias
        return self.placed(kernel(operand, matrix, bias, inputs), lies, (*x.shape[:rows], *weight.shape[:outputs]))

    def splits_outputs(self, weight: Tensor, bias: Tensor | None, inputs: int) -> bool:
        """Whether each rank takes all of a `linear`'s input, and makes its own outputs from what it holds."""
        split = placement_of(weight)
        is_by_outputs = isinstance(split, Shard) and split.dim < weight.ndim - inputs
        return self.mesh is None or (is_by_outputs and (bias is None or placement_of(bias) == split))

    def projected(self, local: Tensor, x: Tensor, weight: Tensor, inputs: int) -> Tensor:
        """The result of such a `linear`, from this rank's part of it."""
        split, rows = placement_of(weight), x.shape[:-inputs]
        lies = Shard(len(rows) + split.dim) if isinstance(split, Shard) else REPLICATED
        return self.placed(local, lies, (*rows, *weight.shape[:-inputs]))

    def embedding(self, kernel: Callable[..., Tensor], ids: Tensor, table: Tensor) -> Tensor:
        split, shape = settled(placement_of(table)), (*ids.shape, table.shape[1])
        ids, rows = self.unwrap(ids, REPLICATED), self.local(table, split, defer=True)
        if split != Shard(0):
            return self.placed(kernel(ids, rows), Shard(ids.ndim) if split == Shard(1) else REPLICATED, shape)
        ids = ids - self.box(table.shape, split).offsets[0]
        nearest = ids.clamp(0, len(rows) - 1)
        return self.placed(kernel(nearest, rows) * (nearest == ids)[..., None], PARTIAL, shape)

    def attention(self, kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        split = Shard(2) if placement_of(q) == Shard(2) else REPLICATED
        heads, kv_heads = q.shape[2], k.shape[2]
        if split == REPLICATED or kv_heads == heads or kv_heads % self.size == 0:
            keys, values = self.local(k, split), self.local(v, split)
        else:
            # This rank's query heads do not end where a group ends, so each gets its own copy.
            mine = self.box(q.shape, split).slices[2]
            keys, values = (self.shared(x).repeat_interleave(heads // kv_heads, 2)[:, :, mine] for x in (k, v))
        return self.placed(kernel(self.local(q, split), keys, values), split, (*q.shape[:3], v.shape[3]))

    def head(self, kernel: Callable[..., Tensor], x: Tensor, head: Tensor) -> Tensor:
        """`kernel(x, rows of the head, the first one's id, ranks that share the head)` gives the loss."""
        if placement_of(head) != Shard(0):
            return self.placed(kernel(self.local(x, REPLICATED), self.local(head, REPLICATED), 0, 1), REPLICATED, ())
        first = self.box(head.shape, Shard(0)).offsets[0]
        return self.placed(kernel(self.shared(x), self.local(head, Shard(0)), first, self.size), REPLICATED, ())
