"""The GPU's grouped GEMMs, torch's and ours in Triton, with their plain definitions and their checks."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ftrain.backends.adding import accumulating_cases, is_set, plain_accumulate_
from ftrain.backends.dispatch import dispatched_backward, dispatched_forward
from ftrain.backends.fast_kernel import NOT_NVIDIA, Case, FastKernel, Variant, dtype_variant
from ftrain.backends.grouped import GroupedKernel, grouped_work, like_matmuls, like_outer
from ftrain.backends.operators import operator

# Empty groups come first, between and last, and no other is a whole number of tiles.
_GROUP_SIZES = [0, 1, 133, 0, 0, 7, 30, 0]


def _torch_grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(a, b, offs=ends)


def _torch_matmuls(lefts: Sequence[Tensor], rights: Sequence[Tensor], ends: Tensor) -> Tensor:
    """Each is a call of its own, so that Inductor can add them up in the kernel that reads their sum."""
    first, *others = [torch_grouped_matmul(a, b, ends) for a, b in zip(lefts, rights, strict=True)]
    return sum(others, first)


def _torch_grouped_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    # torch does not say what it writes for an empty group.
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    return F.grouped_mm(dy.T, x, offs=ends).masked_fill_(is_empty[:, None, None], 0).contiguous()


def _torch_takes(x: Tensor) -> bool:
    return len(x) > 0 and all(size % 8 == 0 for size in x.shape[1:])


def _grouped_matmuls(lefts: list[Tensor], rights: list[Tensor], ends: Tensor) -> Tensor:
    from ftrain.backends.cuda.kernels import grouped

    result = like_matmuls(lefts, rights, ends)
    grouped.matmul(lefts[:2], rights[:2], ends, result)
    if len(lefts) > 2:
        result += _grouped_matmuls(lefts[2:], rights[2:], ends)
    return result


def _grouped_matmul_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    from ftrain.backends.cuda.kernels import grouped

    result = like_outer(dy, x, ends)
    grouped.outer(dy, x, ends, result, overwrites=True)
    return result


def _add_grouped_matmul_(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor, is_first: Tensor | None) -> None:
    from ftrain.backends.cuda.kernels import grouped

    grouped.outer(dy, x, ends, total.view(len(ends), dy.shape[1], x.shape[1]), is_set(is_first))


torch_grouped_matmul = operator(
    _torch_grouped_matmul, lambda a, b, ends: like_matmuls([a], [b], ends), work=grouped_work
)
torch_grouped_outer = operator(_torch_grouped_outer, like_outer, work=grouped_work)
grouped_matmuls = operator(_grouped_matmuls, like_matmuls, work=grouped_work)
grouped_outer = operator(_grouped_matmul_outer, like_outer, work=grouped_work)
add_grouped_outer_ = operator(_add_grouped_matmul_, lambda *_: None, ["total"], partial(grouped_work, accumulates=True))

TORCH = GroupedKernel("torch", _torch_matmuls, torch_grouped_outer, _torch_takes)
TRITON = GroupedKernel("triton", grouped_matmuls, grouped_outer)


def _spans(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]


def _plain_matmuls(lefts: list[Tensor], rights: list[Tensor], ends: Tensor) -> Tensor:
    left = torch.cat(lefts, 1).float()
    right = torch.cat(rights, 1).float()
    # The kernels leave the rows after the last group as they find them.
    result = like_matmuls(lefts, rights, ends).fill_(torch.nan)
    for span, matrix in zip(_spans(ends), right, strict=True):
        result[span] = left[span] @ matrix
    return result


def _plain_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return _plain_matmuls([a], [b], ends)


def _plain_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return torch.stack([dy[span].float().T @ x[span].float() for span in _spans(ends)]).to(dy.dtype)


def _plain_add_outer_(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor, is_first: Tensor | None) -> None:
    plain_accumulate_(total, _plain_outer(dy.float(), x.float(), ends), is_first)


def _variant_of(kernel: GroupedKernel, node: fx.Node) -> Variant | None:
    arguments: Any = node.args
    # Under expert parallelism, a whole pass is one operator, which is told the name of its kernel.
    if node.target in (dispatched_forward, dispatched_backward) and arguments[5] != kernel.name:
        return None
    return dtype_variant(node)


def _operands(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns some experts' inputs, their weights, the gradient of their outputs, and the groups' ends."""
    ends = torch.tensor(list(accumulate(_GROUP_SIZES)), dtype=torch.int32)
    x = torch.randn(sum(_GROUP_SIZES), 80).to(dtype)
    weights = torch.randn(len(ends), 144, 80).to(dtype)
    return x, weights, torch.randn(len(x), 144).to(dtype), ends


def _torch_cases(dtype: torch.dtype) -> Iterator[Case]:
    x, weights, dy, ends = _operands(dtype)
    yield Case(torch_grouped_matmul, (x, weights.mT, ends))
    yield Case(torch_grouped_matmul, (dy, weights, ends))
    yield Case(torch_grouped_outer, (dy, x, ends))


def _triton_cases(dtype: torch.dtype) -> Iterator[Case]:
    x, weights, dy, ends = _operands(dtype)
    yield Case(grouped_matmuls, ([x], [weights.mT], ends))
    thin = torch.randn(len(x), 8).to(dtype)
    factors = torch.randn(len(ends), 8, 80).to(dtype)
    yield Case(grouped_matmuls, ([dy, thin], [weights, factors], ends))
    yield Case(grouped_outer, (dy, x, ends))


def _accumulating_cases(dtype: torch.dtype) -> Iterator[Case]:
    x, weights, dy, ends = _operands(dtype)
    yield from accumulating_cases(add_grouped_outer_, tuple(weights.shape), dy, x, ends)


TORCH_GROUPED_GEMM = FastKernel(
    name="grouped GEMM",
    definitions={torch_grouped_matmul: _plain_matmul, torch_grouped_outer: _plain_outer},
    cases=_torch_cases,
    # On other GPUs, torch reads the groups' ends on the host and loops over them.
    runs_on=lambda capability: capability[0] in (9, 10),
    called_by=[dispatched_forward, dispatched_backward],
    variant_of=partial(_variant_of, TORCH),
)
TRITON_GROUPED_GEMM = FastKernel(
    name="Triton grouped GEMM",
    definitions={grouped_matmuls: _plain_matmuls, grouped_outer: _plain_outer},
    cases=_triton_cases,
    # Triton has no use for the tensor cores of earlier GPUs.
    runs_on=lambda capability: capability >= (8, 0) or capability == NOT_NVIDIA,
    needs_triton=True,
    called_by=[dispatched_forward, dispatched_backward],
    variant_of=partial(_variant_of, TRITON),
)
ACCUMULATING_GROUPED_GEMM = FastKernel(
    name="accumulating grouped GEMM",
    definitions={add_grouped_outer_: _plain_add_outer_},
    cases=_accumulating_cases,
    runs_on=TRITON_GROUPED_GEMM.runs_on,
    needs_triton=True,
)
