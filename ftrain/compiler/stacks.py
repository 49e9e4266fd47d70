"""Stacks: weights that share an input, laid end to end so that one product serves them all.

Only their compute copies are laid out so. A model, its state and its checkpoints keep the separate tensors.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from torch import Tensor

from ftrain.compiler.tensor_parallel import TensorParallel
from ftrain.core.torch_internals import version


@dataclass(frozen=True)
class Stack:
    """Some of a piece's weights, laid end to end, as indices into its `reads`. A stack of one is the weight itself."""

    members: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    """The shape of each member's shard on this rank, during compute."""

    @cached_property
    def sizes(self) -> list[int]:
        return [prod(shape) for shape in self.shapes]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0] if len(self.members) == 1 else (sum(self.sizes),)

    def parts(self, stacked: Tensor) -> list[Tensor]:
        """Returns each member as a view of `stacked`."""
        if len(self.members) == 1:
            return [stacked]
        return [part.view(shape) for part, shape in zip(stacked.split(self.sizes), self.shapes, strict=True)]


class Projection(NamedTuple):
    """A call of `linear` with one of the piece's own weights."""

    operand: Hashable
    """A key that is equal for calls that contract the same input in the same way."""
    weight: int
    bias: int | None


def find_fusions(calls: Sequence[Projection], kinds: Sequence[Hashable]) -> list[list[Projection]]:
    """Returns the groups of calls that can be one product. Their weights' `kinds` must be equal, and not None."""
    uses = Counter(index for call in calls for index in (call.weight, call.bias))
    groups = defaultdict(list)
    for call in calls:
        own = [index for index in (call.weight, call.bias) if index is not None]
        if all(uses[index] == 1 and kinds[index] is not None for index in own):
            groups[call.operand, *(kinds[index] for index in own)].append(call)
    return [group for group in groups.values() if len(group) > 1]


def stacks_for(fusions: Sequence[Sequence[Projection]], shapes: Sequence[tuple[int, ...]]) -> list[Stack]:
    """Returns a stack for each fusion's weights, one for its biases, and a stack of one for every other weight."""
    joined = [tuple(call.weight for call in fusion) for fusion in fusions]
    joined += [biases for each in fusions if (biases := tuple(call.bias for call in each if call.bias is not None))]
    alone = set(range(len(shapes))).difference(*joined)
    every = sorted([*joined, *((index,) for index in alone)])
    return [Stack(members, tuple(shapes[index] for index in members)) for members in every]


class Fused(NamedTuple):
    """A stack of projections, with its local weights and biases."""

    stack: Stack
    weights: Tensor
    biases: Tensor | None


class Stacker:
    """The recorder of a piece's projections during a trace, which computes each `fused` stack as one product."""

    def __init__(self, tp: TensorParallel, weights: Sequence[Tensor], fused: Sequence[Fused]) -> None:
        self.tp = tp
        self.projections: list[Projection] = []
        self._weights = {id(x): index for index, x in enumerate(weights)}
        self._fused = {index: each for each in fused for index in each.stack.members}
        self._products: dict[Hashable, Sequence[Tensor]] = {}
        # Operands are told apart by their ids, which must not be reused meanwhile.
        self._operands: list[Tensor] = []

    def product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int, kernel: Callable[..., Tensor]
    ) -> Tensor | None:
        """Returns this rank's part of a `linear` whose weight is in a stack, and None for any other."""
        index, operand = self._weights.get(id(weight)), (id(x), version(x), weight.shape[-inputs:])
        if index is None or not (bias is None or (id(bias) in self._weights and bias.shape == weight.shape[:-inputs])):
            return None
        self._operands.append(x)
        self.projections.append(Projection(operand, index, self._weights.get(id(bias))))
        if (fused := self._fused.get(index)) is None:
            return None
        stack, columns = fused.stack, prod(weight.shape[-inputs:])
        if (operand, stack) not in self._products:
            y = kernel(self.tp.shared(x).flatten(-inputs), fused.weights.view(-1, columns), fused.biases, 1)
            self._products[operand, stack] = y.split([size // columns for size in stack.sizes], -1)
        at = stack.members.index(index)
        return self._products[operand, stack][at].unflatten(-1, stack.shapes[at][:-inputs])
