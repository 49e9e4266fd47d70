"""Many tensors through one collective. Each function is a task: it yields while the transfer runs."""

from collections.abc import Generator, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from ftrain.compiler.kernels.collectives import Group, start_gather, start_scatter, start_sum
from ftrain.compiler.routes import room
from ftrain.core.box import Box

Result = TypeVar("Result")
Task = Generator[None, None, Result]


def finish(task: Task[Result]) -> Result:
    while True:
        try:
            next(task)
        except StopIteration as done:
            return done.value


def gather(
    shards: Mapping[str, Tensor], dims: Mapping[str, int], wholes: Mapping[str, Tensor], group: Group
) -> Task[None]:
    """Fills `wholes` from every rank's `shards`, which travel in the dtype of `wholes`."""
    shapes = {path: _part_shape(wholes[path], dim, group) for path, dim in dims.items()}
    packed = _buffer(wholes[next(iter(dims))], (), shapes.values())
    for (path, dim), slot in zip(dims.items(), _views(packed, shapes.values()), strict=True):
        slot.narrow(dim, 0, shards[path].shape[dim]).copy_(shards[path])
    wait = start_gather(packed, group)
    del packed, slot
    yield
    for (path, dim), parts in zip(dims.items(), _views(wait(), shapes.values()), strict=True):
        for part, whole in _pairs(parts, wholes[path], dim):
            whole.copy_(part)


def scatter(wholes: dict[str, Tensor], dims: Mapping[str, int], group: Group, index: int) -> Task[None]:
    """Replaces each of `dims`' tensors in `wholes` with this rank's part of its sum over `group`."""
    shapes = {path: _part_shape(wholes[path], dim, group) for path, dim in dims.items()}
    mine = {path: Box.whole(wholes[path].shape).chunk(dim, group.size, index).sizes for path, dim in dims.items()}
    packed = _buffer(wholes[next(iter(dims))], (group.size,), shapes.values())
    for (path, dim), parts in zip(dims.items(), _views(packed, shapes.values()), strict=True):
        for part, whole in _pairs(parts, wholes.pop(path), dim):
            part.copy_(whole)
    wait = start_scatter(packed, group)
    del packed, parts, part, whole
    yield
    for path, padded in zip(dims, _views(wait(), shapes.values()), strict=True):
        wholes[path] = padded[Box.whole(mine[path]).slices].contiguous()


def add_up(tensors: dict[str, Tensor], paths: list[str], group: Group) -> Task[None]:
    """Replaces the tensors at `paths` with their sums over `group`."""
    shapes = [tensors[path].shape for path in paths]
    packed = _buffer(tensors[paths[0]], (), shapes)
    for path, slot in zip(paths, _views(packed, shapes), strict=True):
        slot.copy_(tensors.pop(path))
    wait = start_sum(packed, group)
    del packed, slot
    yield
    tensors.update(zip(paths, _views(wait(), shapes), strict=True))


def _part_shape(whole: Tensor, dim: int, group: Group) -> torch.Size:
    return torch.Size(Box.whole(whole.shape).chunk(dim, group.size, 0).sizes)


def _buffer(like: Tensor, leading: tuple[int, ...], shapes: Iterable[torch.Size]) -> Tensor:
    return like.new_empty((*leading, sum(map(room, shapes))))


def _views(buffer: Tensor, shapes: Iterable[torch.Size]) -> Iterable[Tensor]:
    start = 0
    for shape in shapes:
        yield buffer.narrow(-1, start, shape.numel()).view((*buffer.shape[:-1], *shape))
        start += room(shape)


def _pairs(parts: Tensor, whole: Tensor, dim: int) -> Iterable[tuple[Tensor, Tensor]]:
    """Matching views of `parts`, which is stacked by rank, and of `whole`: the full parts, then a short one."""
    size = parts.shape[dim + 1]
    if size == 0:
        return [(parts, parts)]
    full, rest = divmod(whole.shape[dim], size)
    pairs = [(parts[:full], whole.narrow(dim, 0, full * size).unflatten(dim, (full, size)).movedim(dim, 0))]
    if rest:
        pairs.append((parts[full].narrow(dim, 0, rest), whole.narrow(dim, full * size, rest)))
    return pairs
