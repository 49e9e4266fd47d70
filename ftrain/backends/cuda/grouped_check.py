"""The plain definition of torch's grouped GEMM, and the cases on which it is checked."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends.dispatch import dispatched_backward, dispatched_forward
from ftrain.backends.fast_kernel import Case, FastKernel, Variant
from ftrain.backends.grouped import Groups, grouped_mm
from ftrain.core.nodes import value

# Empty groups come first, between and last, and no other is a whole number of tiles.
_GROUP_SIZES = [0, 1, 133, 0, 0, 7, 30, 0]


def _plain_grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    parts = []
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            parts.append(a[start:end].float() @ b[group].float())
        else:
            parts.append(a[:, start:end].float() @ b[start:end].float())
    if b.ndim == 2:
        return torch.stack(parts).to(a.dtype)
    # The kernel leaves the rows after the last group as it finds them.
    unwritten = torch.full((len(a) - int(ends[-1]), b.shape[2]), torch.nan)
    return torch.cat([*parts, unwritten]).to(a.dtype)


def _weight_gradient(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return Groups(ends, has_kernel=True).outer(dy, x)


def _plain_weight_gradient(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return _plain_grouped_mm(dy.T, x, ends)


def _variant_of(node: fx.Node) -> Variant | None:
    arguments: Any = node.args
    dtype = value(arguments[0]).dtype
    if node.target is not grouped_mm:
        # Under expert parallelism, a whole pass is one operator, which is told whether it has the kernel.
        has_kernel = arguments[5]
        if not has_kernel or dtype != torch.bfloat16:
            return None
    return {"dtype": dtype}


def _cases(dtype: torch.dtype) -> Iterator[Case]:
    ends = torch.tensor(list(accumulate(_GROUP_SIZES)), dtype=torch.int32)
    x = torch.randn(sum(_GROUP_SIZES), 72).to(dtype)
    dy = torch.randn(len(x), 136).to(dtype)
    weights = torch.randn(len(ends), 136, 72).to(dtype)
    yield Case(grouped_mm, (x, weights.mT, ends))
    yield Case(grouped_mm, (dy, weights, ends))
    yield Case(_weight_gradient, (dy, x, ends), _plain_weight_gradient)


GROUPED_GEMM = FastKernel(
    name="grouped GEMM",
    definitions={grouped_mm: _plain_grouped_mm},
    cases=_cases,
    # On other GPUs, torch reads the groups' ends on the host and loops over them.
    runs_on=lambda capability: capability[0] in (9, 10),
    called_by=[dispatched_forward, dispatched_backward],
    variant_of=_variant_of,
)
