"""Operators that accumulate into a gradient in place, instead of making a weight-sized term first.

Those that add a matmul take `is_first`, a flag on the host. If it is set, the total holds nothing yet and is
overwritten, which spares zeroing it and reading the zeros.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends.fast_kernel import Case, OnHost
from ftrain.backends.operators import Work, operator, product_flops


def is_set(flag: Tensor | None) -> bool:
    return flag is not None and flag.tolist()[0]


def _add_product_(total: Tensor, a: Tensor, b: Tensor, is_first: Tensor | None = None) -> None:
    matrix = total.view(len(a), -1)
    if total.dtype == a.dtype:
        matrix.addmm_(a, b, beta=0 if is_set(is_first) else 1)
    elif is_set(is_first):
        matrix.copy_(a @ b)
    else:
        matrix.add_(a @ b)


def _add_rows_(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    total.index_add_(0, ids.flatten(), rows.flatten(0, -2).to(total.dtype))


def plain_accumulate_(total: Tensor, term: Tensor, is_first: Tensor | None) -> None:
    """Does to `total` what an accumulating operator must, given the term that it adds."""
    if is_set(is_first):
        total.zero_()
    total.add_(term.view(total.shape))


def accumulating_cases(accumulator: Any, shape: tuple[int, ...], *operands: Any) -> Iterator[Case]:
    """Yields the self-check's cases of adding to a total, and of overwriting one that holds anything at all."""
    yield Case(accumulator, (10 * torch.randn(shape), *operands, OnHost(torch.tensor([False]))))
    yield Case(accumulator, (torch.full(shape, torch.nan), *operands, OnHost(torch.tensor([True]))))


def adding_work(node: fx.Node) -> Work:
    """Returns the cost of a call whose arguments are a total and the two operands of a matrix product."""
    return Work(product_flops(*node.args[1:3]))


add_product_ = operator(_add_product_, lambda *_: None, ["total"], adding_work)
add_rows_ = operator(_add_rows_, lambda *_: None, ["total"], is_product=False)
