"""Compute copies of the weights that have the same addresses in every call, as a CUDA graph needs."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from torch import Tensor

from ftrain.compiler.graph import Graph
from ftrain.plan.plan import Plan
from ftrain.runtime.weights import Stacked, Weights
from ftrain.runtime.world import World


class WeightsInBuffers(Weights):
    """One call's compute copies, which are written into `buffers`. Those that an earlier call left are used again."""

    def __init__(
        self,
        plan: Plan,
        world: World,
        stacks: Sequence[Sequence[Stacked]],
        stored: Mapping[str, Tensor],
        buffers: dict[Hashable, Tensor],
    ) -> None:
        super().__init__(plan, world, stacks, stored, {})
        self._buffers = buffers

    def new_copy(self, stacked: Stacked) -> Tensor:
        if stacked not in self._buffers:
            self._buffers[stacked] = super().new_copy(stacked)
        return self._buffers[stacked]

    def prepared(self, piece: int, graph: Graph, prepare: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        return super().prepared(piece, graph, lambda: self._in_buffers(piece, graph, prepare()))

    def _in_buffers(self, piece: int, graph: Graph, results: Sequence[Tensor]) -> list[Tensor]:
        weights = {weight.untyped_storage().data_ptr() for weight in self._ready.values()}
        placed = []
        for number, result in enumerate(results):
            if result.untyped_storage().data_ptr() in weights:
                # A view of a weight is already where it was before.
                placed.append(result)
                continue
            buffer = self._buffers.setdefault((piece, graph, number), result)
            if buffer is not result:
                _without_repeats(buffer).copy_(_without_repeats(result))
            placed.append(buffer)
        return placed


def _without_repeats(x: Tensor) -> Tensor:
    """Returns the view of an expanded tensor that has each element once, and so can be written."""
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]
