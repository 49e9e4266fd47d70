"""Operators that accumulate into a gradient in place, instead of making a weight-sized term first."""

from torch import Tensor, fx

from ftrain.backends.operators import Work, operator, product_flops


def _add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.view(len(a), -1).addmm_(a, b)
    else:
        total.view(len(a), -1).add_(a @ b)


def _add_rows_(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    total.index_add_(0, ids.flatten(), rows.flatten(0, -2).to(total.dtype))


def adding_work(node: fx.Node) -> Work:
    """Returns the cost of a call whose arguments are a total and the two operands of a matrix product."""
    return Work(product_flops(*node.args[1:]))


add_product_ = operator(_add_product_, lambda *_: None, ["total"], adding_work)
add_rows_ = operator(_add_rows_, lambda *_: None, ["total"], is_product=False)
