"""Grouped GEMMs: rows that are sorted by expert, each multiplied by its own expert's matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ftrain.backends.operators import WAITING, Work, operator
from ftrain.core.nodes import value

_KERNELS: dict[str, "GroupedKernel"] = {}


@dataclass(frozen=True)
class GroupedKernel:
    """A backend's grouped GEMMs, as `Groups` describes them. An operator's arguments refer to them by name."""

    name: str
    matmuls: Callable[[list[Tensor], list[Tensor], Tensor], Tensor]
    outer: Callable[[Tensor, Tensor, Tensor], Tensor]
    takes: Callable[[Tensor], bool] = lambda operand: True

    def __post_init__(self) -> None:
        _KERNELS[self.name] = self


class Groups(NamedTuple):
    """Where each expert's rows end, and the name of the kernel that multiplies them."""

    ends: Tensor
    kernel: str

    def products(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Returns the sum of the matmuls of pairs of [rows, in] and [expert, in, out]."""
        lefts = [left for left, _ in pairs]
        rights = [right for _, right in pairs]
        return self._kernel_for(*lefts, *rights).matmuls(lefts, rights, self.ends)

    def outer(self, dy: Tensor, x: Tensor) -> Tensor:
        """Returns [expert, out, in], the gradient of a stack that has mapped `x`, [rows, in], to [rows, out]."""
        return self._kernel_for(dy, x).outer(dy, x, self.ends)

    def _kernel_for(self, *operands: Tensor) -> GroupedKernel:
        kernel = _KERNELS[self.kernel]
        return kernel if all(map(kernel.takes, operands)) else LOOPED


def like_matmuls(lefts: Sequence[Tensor], rights: Sequence[Tensor], ends: Tensor) -> Tensor:
    return lefts[0].new_empty(len(lefts[0]), rights[0].shape[2])


def like_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return dy.new_empty(len(ends), dy.shape[1], x.shape[1])


def grouped_work(node: fx.Node, accumulates: bool = False) -> Work:
    """Counts the stacks' bytes too, since an expert with few rows takes as long as its matrix takes to read."""
    arguments: Any = fx.map_arg(node.args, value)
    if accumulates:
        total, dy, x, *_ = arguments
        return Work(2.0 * dy.numel() * x.shape[1], traffic=2 * total.nbytes)
    lefts, rights, _ = arguments
    if isinstance(lefts, Tensor):
        lefts = [lefts]
        rights = [rights]
    flops = sum(2.0 * left.numel() * right.shape[-1] for left, right in zip(lefts, rights, strict=True))
    return Work(flops, traffic=sum(x.nbytes for x in (value(node), *rights) if x.ndim == 3))


def _spans(ends: Tensor) -> list[tuple[int, int, int]]:
    """Returns each group's start and end, and its number of rows rounded up, by 16 or by at most an eighth.

    oneDNN compiles and keeps a kernel for each shape, which costs more than a small product. So shapes must be few.
    """
    return [
        (start, end, end - start + (start - end) % (1 << max(4, (end - start).bit_length() - 4)))
        for start, end in pairwise([0, *ends.tolist()])
    ]


def _padded(x: Tensor, rows: int) -> Tensor:
    """Returns the first `rows` rows of `x`, with zeros for those that it lacks."""
    return x[:rows] if len(x) >= rows else F.pad(x, (0, 0, 0, rows - len(x)))


def _looped_products(lefts: list[Tensor], rights: list[Tensor], ends: Tensor) -> Tensor:
    spans = _spans(ends)
    result = lefts[0].new_empty(max(start + rows for start, _, rows in spans), rights[0].shape[2])
    # What a group writes past its end, the later ones overwrite.
    for (start, _, rows), first, *others in zip(spans, *rights, strict=True):
        out = torch.mm(_padded(lefts[0][start:], rows), first, out=result[start : start + rows])
        for a, b in zip(lefts[1:], others, strict=True):
            out.addmm_(_padded(a[start:], rows), b)
    return result[: len(lefts[0])]


def _looped_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    result, pads_dy = dy.new_empty(len(ends), dy.shape[1], x.shape[1]), dy.shape[1] < x.shape[1]
    for (start, end, rows), out in zip(_spans(ends), result, strict=True):
        # Zeros in the narrower operand cancel the other's rows past the end.
        a, b = (dy[start:end], x[start:]) if pads_dy else (dy[start:], x[start:end])
        torch.mm(_padded(a, rows).T, _padded(b, rows), out=out)
    return result


looped_products = operator(_looped_products, like_matmuls, work=grouped_work)
looped_outer = operator(_looped_outer, like_outer, work=grouped_work)
WAITING.update([looped_products, looped_outer])
LOOPED = GroupedKernel("looped", looped_products, looped_outer)
