"""The plain definitions of the matmuls that do more in their one pass, and the cases on which they are checked."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends.adding import accumulating_cases, plain_accumulate_
from ftrain.backends.cuda.products import add_scaled_matmul_, add_wide_product_, scaled_product, summed_products
from ftrain.backends.fast_kernel import NOT_NVIDIA, Case, FastKernel, Variant, dtype_variant
from ftrain.backends.head import HEAD_OPERATORS, HeadCall


def _plain_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


def _plain_accumulate_(total: Tensor, a: Tensor, b: Tensor, is_first: Tensor | None = None) -> None:
    plain_accumulate_(total, _plain_matmul(a, b), is_first)


def plain_sum(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    total = _plain_matmul(torch.cat(lefts, 1), torch.cat(rights))
    if bias is not None:
        total += bias
    return total.to(lefts[0].dtype)


def _plain_scaled(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (_plain_matmul(a, b.T) * a_scale * b_scale).to(dtype)


def _plain_add_scaled_(total: Tensor, a: Tensor, b: Tensor, *rest: Any) -> None:
    a_scale, b_scale, _, is_first = rest
    plain_accumulate_(total, _plain_scaled(a, b, a_scale, b_scale, torch.float32), is_first)


def _gradient_operands(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields `dy.T` and `x` of a weight's gradient, in sizes that are aligned and that are not."""
    for tokens, outputs, inputs in ((264, 136, 72), (37, 19, 5)):
        yield torch.randn(tokens, outputs).to(dtype).T, torch.randn(tokens, inputs).to(dtype)


def _accumulating_cases(dtype: torch.dtype) -> Iterator[Case]:
    for a, b in _gradient_operands(dtype):
        yield from accumulating_cases(add_wide_product_, (len(a), b.shape[1]), a, b)


def _accumulating_variant(node: fx.Node) -> Variant | None:
    if node.target is add_wide_product_:
        return dtype_variant(node)
    call = HeadCall.of(node)
    if call.trains and add_wide_product_ in call.kernel.calls:
        return {"dtype": call.x.dtype}
    return None


def _sum_cases(dtype: torch.dtype) -> Iterator[Case]:
    lefts = [torch.randn(37, inner).to(dtype) for inner in (3, 16, 72)]
    rights = [torch.randn(136, inner).to(dtype).T for inner in (3, 16, 72)]
    yield Case(summed_products, (lefts, rights, None))
    yield Case(summed_products, (lefts[:2], rights[:2], torch.randn(136).to(dtype)))


def _scaled_cases(dtype: torch.dtype) -> Iterator[Case]:
    # Activations are e4m3, and gradients e5m2.
    for left_dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        a = torch.randn(48, 272).to(left_dtype)
        b = torch.randn(144, 272).to(torch.float8_e4m3fn)
        yield Case(scaled_product, (a, b, torch.tensor(0.125), torch.tensor(4.0), dtype))


def _accumulating_fp8_cases(dtype: torch.dtype) -> Iterator[Case]:
    dy = torch.randn(144, 272).to(torch.float8_e5m2)
    x = torch.randn(272, 272).to(torch.float8_e4m3fn)
    scales = torch.tensor(0.125), torch.tensor(4.0)
    yield from accumulating_cases(add_scaled_matmul_, (len(dy), len(x)), dy, x, *scales, dtype)


ACCUMULATING_MATMUL = FastKernel(
    name="accumulating fp32-output matmul",
    definitions={add_wide_product_: _plain_accumulate_},
    cases=_accumulating_cases,
    runs_on=lambda capability: capability != NOT_NVIDIA,
    called_by=HEAD_OPERATORS,
    variant_of=_accumulating_variant,
)
SUMMED_MATMULS = FastKernel(name="summed matmuls", definitions={summed_products: plain_sum}, cases=_sum_cases)
FP8_MATMUL = FastKernel(
    name="fp8 scaled matmul",
    definitions={scaled_product: _plain_scaled},
    cases=_scaled_cases,
    runs_on=lambda capability: capability >= (8, 9),
)
ACCUMULATING_FP8_MATMUL = FastKernel(
    name="accumulating fp8 matmul",
    definitions={add_scaled_matmul_: _plain_add_scaled_},
    cases=_accumulating_fp8_cases,
    runs_on=lambda capability: capability == (9, 0),
    needs_triton=True,
    variant_of=lambda node: {"dtype": node.args[5]},
)
