"""Moves tensors between placements on the tp axis, and states where each one's gradient lies."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from ftrain.backends.collectives import Group
from ftrain.core.box import Box
from ftrain.core.nodes import because
from ftrain.core.placements import PARTIAL, REPLICATED, as_dtensor, gradient_placement, placement_of


class _Convert(torch.autograd.Function):
    """A change of placement with an explicit gradient, since DTensor's releases place a gradient differently."""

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
    """This rank's view of the tp axis. With no mesh there is one tp rank, every tensor is plain, and nothing moves."""

    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.mesh = mesh
        self.size, self.index = (mesh.size(), mesh.get_local_rank()) if mesh else (1, 0)
        self.cause = ""
        self._shared: dict[int, tuple[Tensor, Tensor]] = {}

    def group(self, is_alone: bool = False) -> Group:
        """Returns the tp ranks, or this one alone, as a kernel's collectives name them."""
        return Group(self.mesh.get_group().group_name, self.size) if self.mesh and not is_alone else Group("", 1)

    def box(self, shape: Sequence[int], placement: Placement) -> Box:
        """Returns this rank's part of a tensor."""
        box = Box.whole(shape)
        return box.chunk(placement.dim, self.size, self.index) if isinstance(placement, Shard) else box

    def wrap(self, local: Tensor, placement: Placement, shape: Sequence[int]) -> Tensor:
        """Makes a DTensor of `shape` from this rank's shard. `placed` does that with an explicit gradient."""
        return as_dtensor(local.contiguous().detach(), self.mesh, [placement], shape) if self.mesh else local

    def unwrap(self, x: Tensor, placement: Placement) -> Tensor:
        """Redistributes `x` and returns this rank's shard. `local` does that with an explicit gradient."""
        if self.mesh is None:
            return x
        placed = x if isinstance(x, DTensor) else self.wrap(x, REPLICATED, x.shape)
        return cast(DTensor, placed).redistribute(placements=[placement]).to_local()

    def local(self, x: Tensor, placement: Placement, gradient: Placement | None = None, defer: bool = False) -> Tensor:
        """Redistributes `x` to `placement`, and returns this rank's shard as a plain tensor.

        The shard's gradient has the placement `gradient`, by default the same. It is redistributed back to that of `x`,
        unless `defer` leaves that to the step's reduction of gradients.
        """
        if self.mesh is None:
            return x

        def back(local: Tensor) -> Tensor:
            found: Any = self.wrap(local, gradient or placement, x.shape)
            if not isinstance(x, DTensor):
                return self.unwrap(found, REPLICATED)
            return found if defer else found.redistribute(placements=[gradient_placement(placement_of(x))])

        # Where nothing moves, the shard is `x`'s own object, and autograd would overwrite an earlier call's history.
        return _Convert.apply(x, lambda x: self.unwrap(x, placement).detach(), back, self.cause)

    def placed(self, local: Tensor, placement: Placement, shape: Sequence[int]) -> Tensor:
        """Makes a tensor of `shape` from this rank's part of it. It undoes `local`."""
        if self.mesh is None:
            return local
        return _Convert.apply(
            local,
            lambda x: self.wrap(x, placement, shape),
            lambda dy: self.unwrap(dy, gradient_placement(placement)),
            self.cause,
        )

    def shared(self, x: Tensor) -> Tensor:
        """Returns `x` replicated, with a partial sum as its gradient. All its users share one gather and one sum."""
        if id(x) not in self._shared:
            self._shared[id(x)] = x, self.local(x, REPLICATED, PARTIAL)
        return self._shared[id(x)][1]
