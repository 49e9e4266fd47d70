"""Operators that add to a gradient where it lies, instead of making a weight-sized term first."""

from torch import Tensor

from ftrain.compiler.kernels.registry import operator


def _add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.view(len(a), -1).addmm_(a, b)
    else:
        total.view(len(a), -1).add_(a @ b)


def _add_rows_(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    ids, rows = ids.flatten(), rows.flatten(0, -2).to(total.dtype)
    # Each device has one of the two that adds repeated ids in a fixed order.
    if total.is_cpu:
        total.index_add_(0, ids, rows)
    else:
        total.index_put_((ids,), rows, accumulate=True)


add_product_ = operator(_add_product_, lambda *_: None, mutates=["total"])
add_rows_ = operator(_add_rows_, lambda *_: None, mutates=["total"])
