"""Gradients on their way from the backward pass to the optimizer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ftrain.core.torch_internals import clone_each, zero_each
from ftrain.plan.plan import Plan
from ftrain.plan.program import Reduce
from ftrain.plan.routes import Exchange
from ftrain.runtime import buckets
from ftrain.runtime.buckets import Task
from ftrain.runtime.weights import Stacked
from ftrain.runtime.world import World


class Gradients:
    """One step's gradients on a rank, which it accumulates over microbatches and reduces over the ranks."""

    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        self.unreduced: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}
        self._scattered: dict[str, Tensor] = {}
        self._reduced: dict[str, Tensor] = {}
        self._running: list[Task[None]] = []

    def totals(self, stacks: Sequence[Stacked], overwritable: Sequence[Stacked]) -> tuple[list[Tensor], bool]:
        """Returns the fp32 tensors that a backward pass adds to, and whether it must overwrite the `overwritable` ones.

        They are made at their first use, so that they reuse freed activations.
        """
        new = [stacked for stacked in stacks if stacked.paths[0] not in self._totals]
        is_first = not any(stacked.paths[0] in self._totals for stacked in overwritable)
        to_zero = []
        for stacked in new:
            total = torch.empty(stacked.stack.shape, dtype=torch.float32, device=self.world.device)
            self._totals[stacked.paths[0]] = total
            self.unreduced |= stacked.parts(total)
            if not (is_first and stacked in overwritable):
                to_zero.append(total)
        zero_each(to_zero)
        return [self._totals[stacked.paths[0]] for stacked in stacks], is_first

    def reduce(self, instruction: Reduce) -> None:
        """Starts a bucket's reduction, and advances earlier ones by one collective, in one order on all ranks."""
        for path in instruction.paths:
            self._totals.pop(path, None)
        self._running.append(self._reduce({path: self.unreduced.pop(path) for path in instruction.paths}, instruction))
        self._advance()

    def sum_tied(self, exchange: Exchange) -> None:
        self._drain()
        buckets.finish(self._exchange(self._reduced, [exchange]))
        self._reduced |= {path: self._reduced[path].to(self.plan.precision.storage) for path in exchange.dims}

    def finish(self) -> dict[str, Tensor]:
        """Returns this rank's part of each gradient, in the optimizer's layout."""
        self._drain()
        return self._reduced

    def _drain(self) -> None:
        while self._running:
            self._advance()

    def _advance(self) -> None:
        self._running = [task for task in self._running if next(task, self) is not self]

    def _reduce(self, sums: dict[str, Tensor], instruction: Reduce) -> Task[None]:
        tensors, paths = self.plan.tensors, list(sums)
        yield from self._exchange(sums, instruction.to_storage)
        for path in paths:
            if path in self._scattered:
                sums[path] = self._scattered.pop(path).add_(sums[path])
        if not instruction.final:
            self._scattered |= sums
            return
        yield from self._exchange(sums, instruction.onward)
        if (dtype := self.plan.precision.storage) != torch.float32:
            untied = [path for path in paths if not tensors[path].is_tied]
            sums |= zip(untied, clone_each([sums[path] for path in untied], dtype), strict=True)
        self._reduced |= sums

    def _exchange(self, sums: dict[str, Tensor], exchanges: Iterable[Exchange]) -> Task[None]:
        for each in exchanges:
            group = self.world.group(each.axis, each.owners)
            if each.op == "all_reduce":
                yield from buckets.all_reduce(sums, list(each.dims), group)
            else:
                yield from buckets.reduce_scatter(sums, each.dims, group, self.world.place[each.axis])
