"""Products that do more in their one pass: give fp32, add to a total, sum with each other, or take fp8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ftrain.backends.adding import add_product_, adding_work, is_set
from ftrain.backends.operators import Work, operator, product_flops
from ftrain.core.nodes import aten, call, name_of, value


def _add_wide_product_(total: Tensor, a: Tensor, b: Tensor, is_first: Tensor | None = None) -> None:
    if a.dtype == total.dtype:
        add_product_(total, a, b, is_first)
    else:
        matrix = total.view(len(a), -1)
        torch.addmm(matrix, a, b, out_dtype=torch.float32, beta=0 if is_set(is_first) else 1, out=matrix)


def _summed_products(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    total = lefts[0] @ rights[0] if bias is None else torch.addmm(bias, lefts[0], rights[0])
    for a, b in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(a, b)
    return total


def _scaled_product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    whole = F.ScalingType.TensorWise
    return F.scaled_mm(a, b.T, a_scale.view(1, 1), whole, b_scale.view(1, 1), whole, output_dtype=dtype)


def _rounded_to_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    # bf16 holds every value of both fp8 formats.
    return x.to(dtype).bfloat16()


def _add_scaled_matmul_(
    total: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, is_first: Tensor | None
) -> None:
    from ftrain.backends.cuda.kernels import matmul

    matmul.accumulate_fp8(total.view(len(a), len(b)), is_set(is_first), aligned(a), aligned(b), a_scale, b_scale)


def aligned(x: Tensor) -> Tensor:
    """Returns a matrix whose rows all start at multiples of 16 bytes, as a tensor descriptor needs."""
    if x.stride(1) == 1 and x.stride(0) * x.itemsize % 16 == 0 and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def like_sum(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    return lefts[0].new_empty(len(lefts[0]), rights[0].shape[1])


def sum_work(node: fx.Node) -> Work:
    arguments: Any = node.args
    return Work(sum(map(product_flops, *arguments[:2])))


def _scaled_work(a: Any, b: Any) -> Work:
    return Work(2.0 * value(a).numel() * len(value(b)))


rounded_to_fp8 = operator(_rounded_to_fp8, lambda x, dtype: torch.empty_like(x, dtype=torch.bfloat16), is_product=False)
add_wide_product_ = operator(_add_wide_product_, lambda *_: None, ["total"], adding_work)
summed_products = operator(_summed_products, like_sum, work=sum_work)
scaled_product = operator(
    _scaled_product,
    lambda a, b, a_scale, b_scale, dtype: a.new_empty(len(a), len(b), dtype=dtype),
    work=lambda node: _scaled_work(*node.args[:2]),
)
add_scaled_matmul_ = operator(
    _add_scaled_matmul_, lambda *_: None, ["total"], lambda node: _scaled_work(*node.args[1:3])
)


def sum_in_epilogues(graph: fx.Graph) -> None:
    """Makes each sum of products one operator, in which each product adds to the one before.

    LoRA's two paths are such a sum, and so is the gradient of an input that several products share. The terms are
    then never stored, read again or kept for the backward pass.
    """
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = [_product_behind(each, node) for each in node.args]
        if node.kwargs or None in terms or len(set(terms)) < 2 or len({value(each).shape for each in terms}) > 1:
            continue
        pairs, biases = zip(*map(operands_of, terms), strict=True)
        if None in biases:
            # The smallest inner dimension goes first: that product is memory-bound, and should not read a total too.
            ordered = sorted(pairs[0] + pairs[1], key=lambda pair: value(pair[0]).shape[1])
            arguments = [a for a, _ in ordered], [b for _, b in ordered], biases[0] or biases[1]
            total = call(summed_products, *arguments, before=node, like=value(terms[0]))
            node.target, node.args = aten.view.default, (total, list(value(node).shape))


def _product_behind(term: Any, total: fx.Node) -> Any:
    """Returns the product of which `term` is a reshape, or None if there is none or it has other users."""
    if not isinstance(term, fx.Node) or (value(term).shape, value(term).dtype) != (
        value(total).shape,
        value(total).dtype,
    ):
        return None
    while name_of(term) in ("view", "_unsafe_view") and len(term.users) == 1:
        term = term.args[0]
    return term if is_matmul(term) and len(term.users) == 1 else None


def is_matmul(node: fx.Node) -> bool:
    return node.target in (aten.mm.default, aten.addmm.default, summed_products) and not node.kwargs


def operands_of(product: Any) -> tuple[list[Any], fx.Node | None]:
    """Returns a product node's pairs of matrices, and its bias or None."""
    if product.target is summed_products:
        return list(zip(*product.args[:2], strict=True)), product.args[2]
    return [product.args[-2:]], product.args[0] if product.target is aten.addmm.default else None
