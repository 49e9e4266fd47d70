"""Weights on their way between the layouts of storage, compute and the optimizer."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ftrain.compiler import routes
from ftrain.compiler.plan import Plan
from ftrain.runtime import buckets
from ftrain.runtime.buckets import Task
from ftrain.runtime.world import World


class Weights:
    """One step's compute copies. A weight that needs neither a gather nor a cast is used where it lies."""

    def __init__(self, plan: Plan, world: World, stored: Mapping[str, Tensor]) -> None:
        self.plan, self.world, self.stored = plan, world, stored
        self._ready: dict[str, Tensor] = {}
        self._arriving: dict[str, Task[None]] = {}

    def gather(self, bucket: int) -> None:
        task = self._gather(self.plan.buckets[bucket])
        next(task, None)
        self._arriving |= dict.fromkeys(self.plan.buckets[bucket], task)

    def release(self, bucket: int) -> None:
        for path in self.plan.buckets[bucket]:
            del self._ready[path]

    def take(self, paths: Iterable[str]) -> list[Tensor]:
        for path in paths:
            if path not in self._ready:
                buckets.finish(self._arriving[path])
        return [self._ready[path] for path in paths]

    def _gather(self, paths: tuple[str, ...]) -> Task[None]:
        dtype, tensors = self.plan.precision.compute, self.plan.tensors
        found = {path: self.stored[path] for path in paths}
        for axis, dims in routes.gathers(self.plan, paths):
            wholes = {}
            for path, dim in dims.items():
                shape = list(found[path].shape)
                shape[dim] = tensors[path].shape[dim]
                wholes[path] = torch.empty(shape, dtype=dtype, device=self.world.device)
            yield from buckets.gather(found, dims, wholes, self.world.group(axis), self.world.place[axis])
            found |= wholes
        self._ready |= {path: w if w.dtype == dtype else w.to(dtype) for path, w in found.items()}


def optimizer_parts(plan: Plan, world: World, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What this rank updates of each trainable weight: all that it stores, unless ZeRO-1 shares the work."""
    parts = {}
    for path, weight in stored.items():
        tensor = plan.tensors[path]
        if tensor.trainable and tensor.optimizer == tensor.storage:
            parts[path] = weight
        elif tensor.trainable:
            part, whole = (
                plan.mesh.box(tensor.shape, each, world.place) for each in (tensor.optimizer, tensor.storage)
            )
            parts[path] = weight[part.within(whole).slices].contiguous()
    return parts


def share_updates(plan: Plan, world: World, parts: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Brings ZeRO-1's updated parts back to every replica, two buckets at a time."""
    previous = None
    for paths in plan.buckets:
        if dims := routes.shared_updates(plan, [path for path in paths if path in parts]):
            task = buckets.gather(parts, dims, stored, world.group("dp"), world.place["dp"])
            next(task)
            if previous:
                buckets.finish(previous)
            previous = task
    if previous:
        buckets.finish(previous)
