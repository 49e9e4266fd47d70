"""Grouped products: rows that are sorted by expert, each multiplied by its own expert's matrix."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ftrain.backends.operators import WAITING, Work, operator, product_flops
from ftrain.core.nodes import value


class Groups(NamedTuple):
    """Where each expert's rows end, and whether the device has one kernel for all groups."""

    ends: Tensor
    has_kernel: bool

    def products(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Returns the sum of the products of pairs of [rows, in] and [expert, in, out]."""
        if all(self._suits_kernel(*pair) for pair in pairs):
            first, *rest = (grouped_mm(a, b, self.ends) for a, b in pairs)
            return sum(rest, first)
        return looped_products([a for a, _ in pairs], [b for _, b in pairs], self.ends)

    def outer(self, dy: Tensor, x: Tensor) -> Tensor:
        """Returns [expert, out, in], the gradient of a stack that has mapped `x`, [rows, in], to [rows, out]."""
        if not self._suits_kernel(dy, x):
            return looped_outer(dy, x, self.ends)
        # The kernel's documentation does not say what it writes for an empty group.
        has_rows = self.ends.diff(prepend=self.ends.new_zeros(1)) > 0
        return torch.where(has_rows[:, None, None], grouped_mm(dy.T, x, self.ends), 0)

    def _suits_kernel(self, *operands: Tensor) -> bool:
        return self.has_kernel and all(
            x.dtype == torch.bfloat16 and len(x) and not any(size % 8 for size in x.shape[1:]) for x in operands
        )


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(a, b, offs=ends)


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


def _looped_work(node: fx.Node) -> Work:
    arguments: Any = node.args
    return Work(sum(map(product_flops, *arguments[:2])), traffic=sum(value(each).nbytes for each in arguments[1]))


def _work(node: fx.Node) -> Work:
    """Counts the stack's bytes too, since an expert with few rows takes as long as its matrix takes to read."""
    stacks = [x for x in (value(node), *map(value, node.all_input_nodes)) if x.ndim == 3]
    return Work(product_flops(*node.args[:2]), traffic=stacks[0].nbytes)


grouped_mm = operator(
    _grouped_mm, lambda a, b, ends: a.new_empty(*[len(ends)] * (b.ndim == 2), len(a), b.shape[-1]), work=_work
)
looped_products = operator(
    _looped_products, lambda a, b, ends: a[0].new_empty(len(a[0]), b[0].shape[2]), work=_looped_work
)
looped_outer = operator(_looped_outer, lambda dy, x, ends: dy.new_empty(len(ends), dy.shape[1], x.shape[1]), work=_work)
WAITING.update([looped_products, looped_outer])
