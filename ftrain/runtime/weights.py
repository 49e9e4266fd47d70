"""Weights on their way between the layouts of storage, compute and the optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ftrain.compiler.graph import Graph
from ftrain.compiler.stacks import Stack
from ftrain.core.torch_internals import copy_each
from ftrain.plan.plan import Plan
from ftrain.plan.program import Gather
from ftrain.plan.routes import Exchange
from ftrain.runtime import buckets
from ftrain.runtime.buckets import Task
from ftrain.runtime.world import World

Paths = tuple[str, ...]


class Stacked(NamedTuple):
    """A stack of weights, with the path of each member."""

    paths: Paths
    stack: Stack

    def parts(self, tensor: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.paths, self.stack.parts(tensor), strict=True))


class Weights:
    """One step's compute copies. A weight that needs neither a gather nor a cast is used where it lies."""

    def __init__(
        self,
        plan: Plan,
        world: World,
        stacks: Sequence[Sequence[Stacked]],
        stored: Mapping[str, Tensor],
        kept: Mapping[Paths, Tensor],
    ) -> None:
        """Takes the `stacks` of each bucket, this rank's `stored` shards, and the copies `kept` from the last step."""
        self.plan, self.world, self.stacks, self.stored, self.kept = plan, world, stacks, stored, kept
        self._ready: dict[Paths, Tensor] = {}
        self._arriving: dict[Paths, Task[None]] = {}
        self._prepared: dict[int, dict[Graph, Sequence[Tensor]]] = {}

    def gather(self, instruction: Gather) -> None:
        """Starts making a bucket's compute copies, without waiting for its all-gathers."""
        task = self._gather(bucket := instruction.bucket, instruction.exchanges)
        next(task, None)
        self._arriving |= {each.paths: task for each in self.stacks[bucket]}

    def release(self, bucket: int) -> None:
        for each in self.stacks[bucket]:
            del self._ready[each.paths]
            for piece in self.plan.tensors[each.paths[0]].readers if self._prepared else ():
                self._prepared.pop(piece, None)

    def take(self, stacks: Sequence[Stacked]) -> list[Tensor]:
        """Returns the compute copies of these stacks, after waiting for any that are still being gathered."""
        for each in stacks:
            if each.paths not in self._ready:
                buckets.finish(self._arriving[each.paths])
        return [self._ready[each.paths] for each in stacks]

    def prepared(self, piece: int, graph: Graph, prepare: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Returns what `prepare` computes from a piece's weights, which is cached until they are released."""
        if graph not in (made := self._prepared.setdefault(piece, {})):
            made[graph] = prepare()
        return made[graph]

    def new_copy(self, stacked: Stacked) -> Tensor:
        """Returns the memory into which a stack is gathered or cast."""
        return self._empty(stacked.stack.shape)

    def _gather(self, bucket: int, exchanges: Sequence[Exchange]) -> Task[None]:
        plan, ready = self.plan, {}
        copies: dict[str, Tensor] = {}
        for each in self.stacks[bucket]:
            if each.paths in self.kept:
                ready[each.paths] = self.kept[each.paths]
            elif plan.tensors[each.paths[0]].is_copied:
                ready[each.paths] = self.new_copy(each)
                copies |= each.parts(ready[each.paths])
            else:
                ready[each.paths] = self.stored[each.paths[0]]
        found = {path: self.stored[path] for path in copies}
        for axis, dims in ((each.axis, each.dims) for each in exchanges):
            wholes = {}
            for path, dim in dims.items():
                shape = (*found[path].shape[:dim], copies[path].shape[dim], *found[path].shape[dim + 1 :])
                wholes[path] = copies[path] if shape == copies[path].shape else self._empty(shape)
            yield from buckets.all_gather(found, dims, wholes, self.world.group(axis), self.world.place[axis])
            found |= wholes
        cast = [path for path in copies if found[path] is not copies[path]]
        copy_each([copies[path] for path in cast], [found[path] for path in cast])
        self._ready |= ready

    def _empty(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=self.plan.precision.compute, device=self.world.device)


def optimizer_parts(plan: Plan, world: World, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the part of each trainable weight that this rank updates: its shard, or under ZeRO-1 a part of it."""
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
