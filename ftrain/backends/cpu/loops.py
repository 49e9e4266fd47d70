"""Equal forms of a few operators, from which Inductor makes faster loops for a CPU."""

from collections.abc import Callable, Sequence
from math import pi, prod, sqrt
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SCALE, _CUBIC = 2 * sqrt(2 / pi), 0.044715
# About as many streams as a prefetcher follows.
_ROWS = 16


def _gate(x: Tensor) -> Tensor:
    """Returns GELU's factor `(1 + tanh(u)) / 2` as `sigmoid(2u)`, since an exponential costs a fraction of a tanh."""
    return torch.sigmoid(x * (_SCALE + _SCALE * _CUBIC * (x * x)))


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    return (x.float() * _gate(x.float())).to(x.dtype) if approximate == "tanh" and x.itemsize <= 4 else NotImplemented


def _gelu_backward(dy: Tensor, x: Tensor, approximate: str = "none") -> Any:
    if approximate != "tanh" or x.itemsize > 4:
        return NotImplemented
    gate = _gate(wide := x.float())
    return (dy * (gate + gate * (1 - gate) * wide * (_SCALE + 3 * _SCALE * _CUBIC * (wide * wide)))).to(x.dtype)


def _sum(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    """Sums over the leading dimensions in two stages. Inductor would walk down each column, missing the cache."""
    count = len(dims or ())
    rows, rest = prod(x.shape[:count]), x.shape[count:]
    is_over_rows = sorted(dims or ()) == list(range(count)) and rest and x.dtype == torch.float32 and not dtype
    if not is_over_rows or rows % _ROWS or rows <= _ROWS or x.numel() < 1 << 17:
        return NotImplemented
    return x.reshape(-1, _ROWS, *rest).sum(1).sum(0).view(*[1] * count * keepdim, *rest)


FASTER_LOOPS: dict[Any, Callable[..., Any]] = {
    aten.gelu.default: _gelu,
    aten.gelu_backward.default: _gelu_backward,
    aten.sum.dim_IntList: _sum,
}
