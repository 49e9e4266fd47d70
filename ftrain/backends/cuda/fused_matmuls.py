"""Operators that give a matmul an epilogue: a bias, and an activation or its gradient. They add LoRA's term too.

A feed-forward layer's gate and up projection are either two tensors or, side by side, one. Lists here hold whichever
the graph has, and `_gate_and_up` tells them apart.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ftrain.backends.cuda.matmul_checks import plain_sum
from ftrain.backends.cuda.products import aligned, like_sum, sum_work
from ftrain.backends.fast_kernel import Case, FastKernel, Variant, dtype_variant
from ftrain.backends.operators import Work, operator, product_flops
from ftrain.core.nodes import aten, value

THIN = 64
"""The largest inner size that the thin matmuls of one call may have together."""


def _gate_and_up(tensors: Sequence[Any], is_gated: bool) -> list[Any]:
    """Returns the one tensor of a plain activation, or the two of a gated one. A None stands for a missing tensor."""
    if not is_gated or len(tensors) == 2:
        return list(tensors)
    return [None, None] if tensors[0] is None else list(tensors[0].chunk(2, -1))


def _thin_summed_matmuls(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    """Computes `summed_products` whose first matmul is thin, without storing that one's result."""
    from ftrain.backends.cuda.kernels import matmul

    total = like_sum(lefts, rights, bias)
    weight = matmul.Weight(*_aligned_alike(rights[1], rights[0]), bias)
    matmul.forward(aligned(lefts[1]), aligned(lefts[0]), [weight], [total])
    for a, b in zip(lefts[2:], rights[2:], strict=True):
        total.addmm_(a, b)
    return total


def _activated_matmul(
    x: Tensor,
    weights: list[Tensor],
    thin_lefts: list[Tensor | None],
    thin_rights: list[Tensor | None],
    biases: list[Tensor | None],
    activation: str,
    is_gated: bool,
) -> list[Tensor]:
    """Returns `x @ weight + thin_left @ thin_right + bias` for each weight, and then the activation of those."""
    from ftrain.backends.cuda.kernels import matmul

    *results, hidden = _like_activated(x, weights, thin_lefts, thin_rights, biases, activation, is_gated)
    thin_x, thin_rights = _sharing_one_left(thin_lefts, thin_rights)
    halves = []
    columns = [_gate_and_up(tensors, is_gated) for tensors in (weights, thin_rights, biases)]
    for weight, thin_right, bias in zip(*columns, strict=True):
        halves.append(matmul.Weight(*_aligned_alike(weight, thin_right), bias))
    matmul.forward(aligned(x), thin_x, halves, _gate_and_up(results, is_gated), hidden, activation)
    return [*results, hidden]


def _activation_gradient_matmul(
    dy: Tensor,
    weight: Tensor,
    thin_left: Tensor | None,
    thin_right: Tensor | None,
    inputs: list[Tensor],
    activation: str,
    is_joined: bool,
) -> list[Tensor]:
    """Returns the gradients of an activation's `inputs`, given that its result's is `dy @ weight + thin matmul`."""
    from ftrain.backends.cuda.kernels import matmul

    gradients = _like_gradients(dy, weight, thin_left, thin_right, inputs, activation, is_joined)
    thin_dy = None if thin_left is None else aligned(thin_left)
    rights = matmul.Weight(*_aligned_alike(weight, thin_right))
    inputs = [aligned(x) for x in inputs]
    matmul.backward(aligned(dy), thin_dy, rights, inputs, _gate_and_up(gradients, is_joined), activation)
    return gradients


def _sharing_one_left(lefts: list[Any], rights: list[Any]) -> tuple[Tensor | None, list[Any]]:
    """Returns one left operand for all the thin matmuls, and right operands that give the same results with it."""
    if lefts[0] is None:
        return None, rights
    if len(lefts) == 1:
        return aligned(lefts[0]), rights
    # The kernel pads the first with zeros by itself.
    second = F.pad(rights[1].T, (len(rights[0]), 0)).T
    return torch.cat(lefts, 1), [rights[0], second]


def _aligned_alike(weight: Tensor, thin: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns both aligned, and `thin` transposed if `weight` is."""
    if weight.stride(1) == 1:
        return aligned(weight), None if thin is None else aligned(thin)
    return aligned(weight.T).T, None if thin is None else aligned(thin.T).T


def _like_activated(x: Tensor, weights: list[Tensor], *settings: Any) -> list[Tensor]:
    is_gated = settings[-1]
    results = [x.new_empty(len(x), weight.shape[1]) for weight in weights]
    return [*results, x.new_empty(_gate_and_up(results, is_gated)[0].shape)]


def _like_gradients(dy: Tensor, weight: Tensor, *settings: Any) -> list[Tensor]:
    *_, inputs, _, is_joined = settings
    if is_joined:
        return [dy.new_empty(len(dy), 2 * weight.shape[1])]
    return [dy.new_empty(x.shape) for x in inputs]


def _activated_work(node: fx.Node) -> Work:
    arguments: Any = node.args
    x, weights, thin_lefts, thin_rights, *_ = arguments
    flops = 0.0
    for weight, thin_left, thin_right in zip(weights, thin_lefts, thin_rights, strict=True):
        flops += product_flops(x, weight)
        flops += product_flops(thin_left, thin_right) if thin_left else 0
    return Work(flops, traffic=value(node)[-1].nbytes)


def _gradient_work(node: fx.Node) -> Work:
    arguments: Any = node.args
    dy, weight, thin_left, thin_right, inputs, *_ = arguments
    flops = product_flops(dy, weight)
    flops += product_flops(thin_left, thin_right) if thin_left else 0
    return Work(flops, traffic=sum(value(x).nbytes for x in inputs))


thin_summed_matmuls = operator(_thin_summed_matmuls, like_sum, work=sum_work)
activated_matmul = operator(_activated_matmul, _like_activated, work=_activated_work)
activation_gradient_matmul = operator(_activation_gradient_matmul, _like_gradients, work=_gradient_work)


def _plain_affine(x: Tensor, weight: Tensor, thin_left: Any, thin_right: Any, bias: Tensor | None) -> Tensor:
    if thin_left is None:
        return plain_sum([x], [weight], bias)
    return plain_sum([thin_left, x], [thin_right, weight], bias)


def _plain_activation(x: Tensor, activation: str) -> Tensor:
    return F.silu(x.float()) if activation == "silu" else F.gelu(x.float(), approximate="tanh")


def _plain_activated(
    x: Tensor, weights: list[Tensor], thin_lefts: Any, thin_rights: Any, biases: Any, activation: str, is_gated: bool
) -> list[Tensor]:
    results = [_plain_affine(x, *operands) for operands in zip(weights, thin_lefts, thin_rights, biases, strict=True)]
    inputs = _gate_and_up(results, is_gated)
    hidden = _plain_activation(inputs[0], activation)
    if is_gated:
        hidden = hidden * inputs[1]
    return [*results, hidden.to(x.dtype)]


def _plain_gradients(
    dy: Tensor, weight: Tensor, thin_left: Any, thin_right: Any, inputs: list[Tensor], activation: str, is_joined: bool
) -> list[Tensor]:
    d_hidden = _plain_affine(dy, weight, thin_left, thin_right, None).float()
    d_activated = d_hidden * inputs[1] if len(inputs) == 2 else d_hidden
    if activation == "silu":
        gradients = [aten.silu_backward(d_activated, inputs[0].float())]
    else:
        gradients = [aten.gelu_backward(d_activated, inputs[0].float(), approximate="tanh")]
    if len(inputs) == 2:
        gradients.append(d_hidden * _plain_activation(inputs[0], activation))
    if is_joined:
        gradients = [torch.cat(gradients, 1)]
    return [gradient.to(dy.dtype) for gradient in gradients]


# The checks' matrices have several tiles in each direction, the last of which is ragged. Their widths are
# multiples of 16, as a model's are, so that Triton builds the very kernel that the run will use.
_ROWS = 141
_INNER = 208
_COLUMNS = 272


def _weight(dtype: torch.dtype, inner: int, columns: int, is_transposed: bool) -> Tensor:
    weight = (torch.randn(inner, columns) / inner**0.5).to(dtype)
    return weight.T.contiguous().T if is_transposed else weight


def _thin_pair(dtype: torch.dtype, rank: int, columns: int, is_transposed: bool) -> tuple[Tensor | None, Tensor | None]:
    if not rank:
        return None, None
    return torch.randn(_ROWS, rank).to(dtype), _weight(dtype, rank, columns, is_transposed)


def _sum_cases(dtype: torch.dtype, rank: int, is_transposed: bool, has_bias: bool) -> Iterator[Case]:
    thin_left, thin_right = _thin_pair(dtype, rank, _COLUMNS, is_transposed)
    lefts = [thin_left, *torch.randn(2, _ROWS, _INNER).to(dtype)]
    rights = [thin_right, *(_weight(dtype, _INNER, _COLUMNS, is_transposed) for _ in range(2))]
    bias = torch.randn(_COLUMNS).to(dtype) if has_bias else None
    yield Case(thin_summed_matmuls, (lefts, rights, bias))


def _activated_cases(
    dtype: torch.dtype, rank: int, is_transposed: bool, has_bias: bool, activation: str, is_gated: bool
) -> Iterator[Case]:
    x = torch.randn(_ROWS, _INNER).to(dtype)
    layouts = [[2 * _COLUMNS], [_COLUMNS, _COLUMNS]] if is_gated else [[_COLUMNS]]
    for widths in layouts:
        weights = [_weight(dtype, _INNER, width, is_transposed) for width in widths]
        thin_lefts, thin_rights = zip(*(_thin_pair(dtype, rank, width, is_transposed) for width in widths), strict=True)
        biases = [torch.randn(width).to(dtype) if has_bias else None for width in widths]
        yield Case(activated_matmul, (x, weights, list(thin_lefts), list(thin_rights), biases, activation, is_gated))


def _gradient_cases(
    dtype: torch.dtype, rank: int, is_transposed: bool, activation: str, is_gated: bool
) -> Iterator[Case]:
    dy = torch.randn(_ROWS, _INNER).to(dtype)
    weight = _weight(dtype, _INNER, _COLUMNS, is_transposed)
    thin_pair = _thin_pair(dtype, rank, _COLUMNS, is_transposed)
    inputs = list((2 * torch.randn(_ROWS, 2 * _COLUMNS)).to(dtype).chunk(2, 1))
    if is_gated:
        yield Case(activation_gradient_matmul, (dy, weight, *thin_pair, inputs, activation, True))
        yield Case(activation_gradient_matmul, (dy, weight, *thin_pair, inputs, activation, False))
    else:
        yield Case(activation_gradient_matmul, (dy, weight, *thin_pair, inputs[:1], activation, False))


def _matmul_variant(node: fx.Node, weight: fx.Node, thin_left: fx.Node | None) -> Variant:
    # The kernel's code is the same for every rank but 0.
    return dtype_variant(node) | {"rank": 8 if thin_left else 0, "is_transposed": value(weight).stride(1) != 1}


def _sum_variant(node: fx.Node) -> Variant:
    arguments: Any = node.args
    lefts, rights, bias = arguments
    return _matmul_variant(node, rights[1], lefts[0]) | {"has_bias": bool(bias)}


def _activated_variant(node: fx.Node) -> Variant:
    arguments: Any = node.args
    _, weights, thin_lefts, _, biases, activation, is_gated = arguments
    epilogue = {"has_bias": bool(biases[0]), "activation": activation, "is_gated": is_gated}
    return _matmul_variant(node, weights[0], thin_lefts[0]) | epilogue


def _gradient_variant(node: fx.Node) -> Variant:
    arguments: Any = node.args
    _, weight, thin_left, _, inputs, activation, _ = arguments
    return _matmul_variant(node, weight, thin_left) | {"activation": activation, "is_gated": len(inputs) == 2}


def _is_hopper(capability: tuple[int, int]) -> bool:
    """The kernels' tiles are sized for Hopper, and are not known to keep up with cuBLAS on any other GPU."""
    return capability == (9, 0)


THIN_SUMMED_MATMULS = FastKernel(
    name="matmul with LoRA's term",
    definitions={thin_summed_matmuls: plain_sum},
    cases=_sum_cases,
    runs_on=_is_hopper,
    needs_triton=True,
    variant_of=_sum_variant,
    typical={"rank": 8, "is_transposed": True, "has_bias": True},
)
ACTIVATED_MATMUL = FastKernel(
    name="matmul with an activation",
    definitions={activated_matmul: _plain_activated},
    cases=_activated_cases,
    runs_on=_is_hopper,
    needs_triton=True,
    variant_of=_activated_variant,
    typical={"rank": 8, "is_transposed": True, "has_bias": True, "activation": "silu", "is_gated": True},
)
ACTIVATION_GRADIENT_MATMUL = FastKernel(
    name="matmul with an activation's gradient",
    definitions={activation_gradient_matmul: _plain_gradients},
    cases=_gradient_cases,
    runs_on=_is_hopper,
    needs_triton=True,
    variant_of=_gradient_variant,
    typical={"rank": 8, "is_transposed": False, "activation": "gelu", "is_gated": True},
)
