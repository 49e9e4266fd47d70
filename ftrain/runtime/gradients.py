"""Gradients on their way from the backward pass to the optimizer.

Along each mesh axis on which a weight is whole during compute, ranks hold summands of its gradient.
The sum is scattered if the optimizer's layout splits the tensor on that axis, and replicated if not.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ftrain.compiler.mesh import NESTING, split_dim
from ftrain.compiler.plan import Plan
from ftrain.runtime import buckets
from ftrain.runtime.buckets import Task
from ftrain.runtime.world import World


class Gradients:
    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        self.axes = [axis for axis in NESTING if axis != "pp" and plan.mesh[axis] > 1]
        self.unreduced: dict[str, Tensor] = {}
        self._scattered: dict[str, Tensor] = {}
        self._reduced: dict[str, Tensor] = {}
        self._running: list[Task[None]] = []

    def total(self, path: str, like: Tensor) -> Tensor:
        """The tensor that a backward pass adds to. Made late, it takes the place of freed activations."""
        if path not in self.unreduced:
            self.unreduced[path] = torch.zeros(like.shape, dtype=torch.float32, device=like.device)
        return self.unreduced[path]

    def reduce(self, bucket: int, final: bool) -> None:
        """Starts a bucket, and moves the earlier ones on by one collective, in the same order on all ranks."""
        tensors = self.plan.tensors
        paths = [path for path in self.plan.buckets[bucket] if path in self.unreduced]
        moving = [path for path in paths if final or tensors[path].storage != tensors[path].compute]
        self._running.append(self._reduce({path: self.unreduced.pop(path) for path in moving}, final))
        self._advance()

    def finish(self) -> dict[str, Tensor]:
        while self._running:
            self._advance()
        # Stages that share a weight meet only now, so that neither holds up the pipeline.
        for owners in sorted({self.plan.tensors[path].owners for path in self._reduced}):
            if len(owners) > 1:
                tied = sorted(path for path in self._reduced if self.plan.tensors[path].owners == owners)
                buckets.finish(buckets.add_up(self._reduced, tied, self.world.group("pp", owners)))
                self._reduced |= {path: self._reduced[path].to(self.plan.precision.storage) for path in tied}
        return self._reduced

    def _advance(self) -> None:
        self._running = [task for task in self._running if next(task, self) is not self]

    def _reduce(self, sums: dict[str, Tensor], final: bool) -> Task[None]:
        tensors, paths = self.plan.tensors, list(sums)

        def dims(axis: str, stored: bool) -> dict[str, int]:
            return {
                path: dim
                for path in paths
                if (dim := split_dim(tensors[path].optimizer, axis)) is not None
                and split_dim(tensors[path].compute, axis) is None
                and stored == (split_dim(tensors[path].storage, axis) is not None)
            }

        yield from self._scatter(sums, ((axis, dims(axis, stored=True)) for axis in self.axes))
        for path in paths:
            if path in self._scattered:
                sums[path] = self._scattered.pop(path).add_(sums[path])
        if not final:
            self._scattered |= sums
            return
        yield from self._scatter(sums, ((axis, dims(axis, stored=False)) for axis in self.axes))
        for axis in self.axes:
            if whole := [path for path in paths if split_dim(tensors[path].optimizer, axis) is None]:
                yield from buckets.add_up(sums, whole, self.world.group(axis))
        if (dtype := self.plan.precision.storage) != torch.float32:
            sums |= {path: sums[path].to(dtype) for path in paths if len(tensors[path].owners) == 1}
        self._reduced |= sums

    def _scatter(self, sums: dict[str, Tensor], rounds: Iterable[tuple[str, dict[str, int]]]) -> Task[None]:
        for axis, dims in rounds:
            if dims:
                yield from buckets.scatter(sums, dims, self.world.group(axis), self.world.place[axis])
