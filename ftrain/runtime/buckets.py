"""Collectives that pack many tensors into one buffer. Each is a task: a generator that yields while it transfers."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from torch import Tensor

from ftrain.backends.collectives import Group
from ftrain.core.torch_internals import copy_each
from ftrain.plan.routes import room

type Task[Result] = Generator[None, None, Result]


def finish[Result](task: Task[Result]) -> Result:
    """Runs a task to its end, and returns its result."""
    while True:
        try:
            next(task)
        except StopIteration as done:
            return done.value


def all_gather(
    shards: Mapping[str, Tensor], dims: Mapping[str, int], wholes: Mapping[str, Tensor], group: Group, index: int
) -> Task[None]:
    """Fills `wholes` from every rank's `shards`, which travel in the dtype of `wholes`."""
    targets, parts = [wholes[path] for path in dims], [shards[path] for path in dims]
    slots, size = _layout(tuple(x.shape for x in targets), tuple(dims.values()), group.size)
    stack = targets[0].new_empty(group.size, size)
    copy_each([slot.part(stack, x.shape, index * size) for slot, x in zip(slots, parts, strict=True)], parts)
    wait = group.start_all_gather(stack[index], stack)
    yield
    in_stack, in_wholes = _matching(slots, wait(), targets)
    copy_each(in_wholes, in_stack)


def reduce_scatter(wholes: dict[str, Tensor], dims: Mapping[str, int], group: Group, index: int) -> Task[None]:
    """Replaces each of `dims`' tensors in `wholes` with this rank's part of its sum over `group`."""
    sources = [wholes.pop(path) for path in dims]
    slots, size = _layout(tuple(x.shape for x in sources), tuple(dims.values()), group.size)
    packed = sources[0].new_empty(group.size, size)
    copy_each(*_matching(slots, packed, sources))
    del sources
    wait = group.start_reduce_scatter(packed)
    del packed
    yield
    summed = wait()
    wholes.update(
        (path, slot.part(summed, slot.shape_at(index)).contiguous()) for path, slot in zip(dims, slots, strict=True)
    )


def all_reduce(tensors: dict[str, Tensor], paths: list[str], group: Group) -> Task[None]:
    """Replaces the tensors at `paths` with their sums over `group`."""
    sources = [tensors.pop(path) for path in paths]
    slots, size = _layout(tuple(x.shape or (1,) for x in sources), (0,) * len(paths), 1)
    shapes = [x.shape for x in sources]
    packed = sources[0].new_empty(size)
    copy_each([slot.part(packed, shape) for slot, shape in zip(slots, shapes, strict=True)], sources)
    wait = group.start_all_reduce(packed)
    del packed, sources
    yield
    summed = wait()
    tensors.update((path, slot.part(summed, shape)) for path, slot, shape in zip(paths, slots, shapes, strict=True))


class _Slot(NamedTuple):
    """The place of one tensor's shard in a rank's buffer. The shards of later ranks may be short, or empty."""

    whole: tuple[int, ...]
    dim: int
    length: int
    strides: tuple[int, ...]
    start: int

    def shape_at(self, index: int) -> tuple[int, ...]:
        own = max(0, min(self.length, self.whole[self.dim] - index * self.length))
        return (*self.whole[: self.dim], own, *self.whole[self.dim + 1 :])

    def part(self, buffer: Tensor, shape: Sequence[int], offset: int = 0) -> Tensor:
        return buffer.as_strided(shape, self.strides[: len(shape)], offset + self.start)

    def pairs(self, stack: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields matching views of all ranks' buffers and of `whole`: one for the full shards, one for a short one."""
        if not whole.numel():
            return
        (full, rest), row = divmod(self.whole[self.dim], self.length), stack.shape[1]
        outer, run = prod(self.whole[: self.dim]), self.length * self.strides[self.dim]
        even = whole.narrow(self.dim, 0, full * self.length) if rest else whole
        yield stack.as_strided((outer, full, run), (run, row, 1), self.start), even.view(outer, full, run)
        if rest:
            short = whole.narrow(self.dim, full * self.length, rest)
            yield stack.as_strided(short.shape, self.strides, full * row + self.start), short


@lru_cache(maxsize=1024)
def _layout(shapes: Sequence[Sequence[int]], dims: Sequence[int], ranks: int) -> tuple[list[_Slot], int]:
    """Returns the slot of each tensor, and the number of elements in one rank's buffer."""
    slots, start = [], 0
    for shape, dim in zip(shapes, dims, strict=True):
        part = (*shape[:dim], -(-shape[dim] // ranks), *shape[dim + 1 :])
        strides = tuple(prod(part[after:]) for after in range(1, len(part) + 1))
        slots.append(_Slot(tuple(shape), dim, part[dim], strides, start))
        start += room(part)
    return slots, start


def _matching(slots: Sequence[_Slot], stack: Tensor, wholes: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    pairs = [pair for slot, whole in zip(slots, wholes, strict=True) for pair in slot.pairs(stack, whole)]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
