"""Compute copies of the weights that have the same addresses in every call, as a CUDA graph needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ftrain.compiler.graph import Graph
from ftrain.runtime.executable import Executable
from ftrain.runtime.weights import Stacked, Weights
from ftrain.runtime.world import World


@dataclass
class Buffers:
    """The memory of compute copies, and of what is prepared from them, which outlasts a call."""

    copies: dict[Stacked, Tensor] = field(default_factory=dict)
    prepared: dict[tuple[int, Graph, int], Tensor] = field(default_factory=dict)
    """By the piece, the graph that prepares them, and the number of that graph's result."""

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in [*self.copies.values(), *self.prepared.values()])

    def used_by(self, executable: Executable) -> "Buffers":
        """Returns those buffers that `executable` reads."""
        stacks = {stacked for bucket in executable.bucket_stacks for stacked in bucket}
        graphs = {piece.prepare for piece in executable.pieces}
        copies = {stacked: x for stacked, x in self.copies.items() if stacked in stacks}
        prepared = {key: x for key, x in self.prepared.items() if key[1] in graphs}
        return Buffers(copies, prepared)


class WeightsInBuffers(Weights):
    """One call's compute copies, which are written into `buffers`. Those that an earlier call left are used again."""

    def __init__(self, executable: Executable, world: World, stored: Mapping[str, Tensor], buffers: Buffers) -> None:
        super().__init__(executable.plan, world, executable.bucket_stacks, stored, {})
        self._buffers = buffers

    def new_copy(self, stacked: Stacked) -> Tensor:
        if stacked not in self._buffers.copies:
            self._buffers.copies[stacked] = super().new_copy(stacked)
        return self._buffers.copies[stacked]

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
            buffer = self._buffers.prepared.setdefault((piece, graph, number), result)
            if buffer is not result:
                _without_repeats(buffer).copy_(_without_repeats(result))
            placed.append(buffer)
        return placed


def _without_repeats(x: Tensor) -> Tensor:
    """Returns the view of an expanded tensor that has each element once, and so can be written."""
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]
