"""Runs a kernel's cases in this process, and measures how far it is from its plain definition."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftrain.backends.fast_kernel import Case, FastKernel, OnHost, Variant
from ftrain.core.torch_internals import pytree

# By the bytes of a float. Each is a few times its rounding, and below the rounding of the next narrower one.
_TOLERANCES = {1: 0.06, 2: 0.02, 4: 5e-4, 8: 5e-4}
# With all bits set, a float of any width is NaN and an integer is -1.
_POISON = 0xFF
_MARGIN_BYTES = 1024


class Deviation(NamedTuple):
    """The error of one of a kernel's results, and the most that rounding explains."""

    error: float
    tolerance: float

    @property
    def severity(self) -> float:
        """The error as a multiple of the tolerance. Above 1, the kernel is wrong."""
        return self.error / self.tolerance


def compare(kernel: FastKernel, variant: Variant, device: torch.device | str) -> Deviation:
    """Returns the worst deviation over the cases of one variant of `kernel`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        cases = list(kernel.cases(**variant))
    deviations = []
    for case in cases:
        deviations += _compare_case(case, case.plain or kernel.definitions[case.function], device)
    return max(deviations, key=lambda deviation: deviation.severity)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the largest error of any row, as a share of that row's norm or of a typical row's, whichever is larger.

    One wrong row would vanish in the norm of a whole tensor, and rounding averages out within a row.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not expected.numel():
        return 0.0
    actual = torch.atleast_2d(actual.double())
    expected = torch.atleast_2d(expected.double())
    errors = torch.where(actual == expected, 0, actual - expected).norm(dim=-1)
    norms = expected.nan_to_num(posinf=0, neginf=0).norm(dim=-1)
    typical_norm = norms.square().mean().sqrt().clamp(min=1e-30)
    error = float((errors / torch.maximum(norms, typical_norm)).max())
    return math.inf if math.isnan(error) else error


def with_gradients(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Returns `function(*inputs)` and the gradient of each input, so that one case covers both passes."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def _compare_case(case: Case, plain: Callable[..., Any], device: torch.device | str) -> list[Deviation]:
    _poison_free_memory(device)
    margins: list[Tensor] = []
    actual = _outcome(case.function, case.arguments, partial(_between_margins, device, margins))
    expected = _outcome(plain, case.arguments, torch.clone)
    deviations = []
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = case.tolerance or _TOLERANCES[theirs.itemsize]
        if theirs.is_floating_point():
            deviations.append(Deviation(relative_error(ours, theirs), tolerance))
        elif not torch.equal(ours, theirs):
            deviations.append(Deviation(math.inf, tolerance))
    for margin in margins:
        if not bool((margin.cpu() == _POISON).all()):
            raise IndexError("it wrote outside one of its arguments")
    return deviations


def _poison_free_memory(device: torch.device | str) -> None:
    """Leaves NaN in the blocks that torch's allocator hands out next, so that a result that is never written shows."""
    blocks = [torch.full((1 << 18,), torch.nan, device=device) for _ in range(8)]
    blocks.clear()


def _outcome(
    function: Callable[..., Any], arguments: tuple[Any, ...], copy: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Calls `function` on copies of `arguments`. Returns its results and then those copies, all on the CPU."""
    copies = pytree.tree_map_only(Tensor, copy, arguments)
    copies = pytree.tree_map_only(OnHost, lambda argument: argument.tensor, copies)
    with torch.no_grad():
        results = function(*copies)
    return [x.cpu() for x in pytree.tree_leaves((results, copies)) if isinstance(x, Tensor)]


def _between_margins(device: torch.device | str, margins: list[Tensor], x: Tensor) -> Tensor:
    """Returns a copy of `x` on the device amid NaN, so that a read or a write out of bounds shows."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    size = extent * x.itemsize if x.numel() else 0
    memory = torch.full((size + 2 * _MARGIN_BYTES,), _POISON, dtype=torch.uint8)
    offset = _MARGIN_BYTES // x.itemsize
    memory.view(x.dtype).as_strided(x.shape, x.stride(), offset).copy_(x)
    memory = memory.to(device)
    margins += [memory[:_MARGIN_BYTES], memory[-_MARGIN_BYTES:]]
    return memory.view(x.dtype).as_strided(x.shape, x.stride(), offset)
