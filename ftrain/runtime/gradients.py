"""Gradients on their way from the backward pass to the optimizer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ftrain.core.torch_internals import clone_each, zero_each
from ftrain.plan import routes
from ftrain.plan.plan import Plan
from ftrain.runtime import buckets
from ftrain.runtime.buckets import Task
from ftrain.runtime.weights import Stacked
from ftrain.runtime.world import World


class Gradients:
    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        self.unreduced: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}
        self._scattered: dict[str, Tensor] = {}
        self._reduced: dict[str, Tensor] = {}
        self._running: list[Task[None]] = []

    def totals(self, stacks: Sequence[Stacked]) -> list[Tensor]:
        """The tensors that a backward pass adds to. Made late, they take the place of freed activations."""
        new = [each for each in stacks if each.paths[0] not in self._totals]
        made = [torch.empty(each.stack.shape, dtype=torch.float32, device=self.world.device) for each in new]
        zero_each(made)
        for each, total in zip(new, made, strict=True):
            self._totals[each.paths[0]] = total
            self.unreduced |= each.parts(total)
        return [self._totals[each.paths[0]] for each in stacks]

    def reduce(self, bucket: int, final: bool) -> None:
        """Starts a bucket, and moves the earlier ones on by one collective, in the same order on all ranks."""
        moving = routes.moving(self.plan, (path for path in self.plan.buckets[bucket] if path in self.unreduced), final)
        for path in moving:
            self._totals.pop(path, None)
        self._running.append(self._reduce({path: self.unreduced.pop(path) for path in moving}, final))
        self._advance()

    def finish(self) -> dict[str, Tensor]:
        while self._running:
            self._advance()
        # Stages that share a weight meet only now, so that neither holds up the pipeline.
        for owners, tied in routes.tied_sums(self.plan, list(self._reduced)):
            buckets.finish(buckets.all_reduce(self._reduced, tied, self.world.group("pp", owners)))
            self._reduced |= {path: self._reduced[path].to(self.plan.precision.storage) for path in tied}
        return self._reduced

    def _advance(self) -> None:
        self._running = [task for task in self._running if next(task, self) is not self]

    def _reduce(self, sums: dict[str, Tensor], final: bool) -> Task[None]:
        tensors, paths = self.plan.tensors, list(sums)
        yield from self._scatter(sums, routes.scatters(self.plan, paths, stored=True))
        for path in paths:
            if path in self._scattered:
                sums[path] = self._scattered.pop(path).add_(sums[path])
        if not final:
            self._scattered |= sums
            return
        yield from self._scatter(sums, routes.scatters(self.plan, paths, stored=False))
        for axis, whole in routes.sums(self.plan, paths):
            yield from buckets.all_reduce(sums, whole, self.world.group(axis))
        if (dtype := self.plan.precision.storage) != torch.float32:
            untied = [path for path in paths if len(tensors[path].owners) == 1]
            sums |= zip(untied, clone_each([sums[path] for path in untied], dtype), strict=True)
        self._reduced |= sums

    def _scatter(self, sums: dict[str, Tensor], rounds: Iterable[tuple[str, dict[str, int]]]) -> Task[None]:
        for axis, dims in rounds:
            yield from buckets.reduce_scatter(sums, dims, self.world.group(axis), self.world.place[axis])
