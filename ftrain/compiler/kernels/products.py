"""Matrix products from the faster library, and products that add to a gradient where it lies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ftrain.compiler.kernels.registry import operator
from ftrain.core.torch_internals import onednn_linear

# Below this many multiplications, oneDNN's cost per call outweighs its wider vectors.
_ONEDNN_LEAST = 1 << 22


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    dense = b.is_contiguous() or b.T.is_contiguous()
    return onednn_linear(a, (b if dense else b.contiguous()).T)


def _add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.view(len(a), -1).addmm_(a, b)


def _add_rows_(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    ids, rows = ids.flatten(), rows.flatten(0, -2).to(total.dtype)
    # Each device has one of the two that adds repeated ids in a fixed order.
    if total.is_cpu:
        total.index_add_(0, ids, rows)
    else:
        total.index_put_((ids,), rows, accumulate=True)


onednn_product = operator(_onednn_product, lambda a, b: a.new_empty(len(a), b.shape[1]))
add_product_ = operator(_add_product_, lambda *_: None, mutates=["total"])
add_rows_ = operator(_add_rows_, lambda *_: None, mutates=["total"])


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return a.dtype == torch.float32 and a.numel() * b.shape[1] >= _ONEDNN_LEAST


def product(a: Tensor, b: Tensor, onednn: bool) -> Tensor:
    """`a @ b`, perhaps as a transposed view: oneDNN needs its left side by rows, so the least is copied."""
    if not (onednn and _suits_onednn(a, b)):
        return a @ b
    if a.is_contiguous() or a.numel() <= b.numel() + len(a) * b.shape[1]:
        return onednn_product(a.contiguous(), b)
    return onednn_product(b.T.contiguous(), a.T).T


def add_product(total: Tensor, a: Tensor, b: Tensor, onednn: bool) -> None:
    if total.dtype == a.dtype and not (onednn and _suits_onednn(a, b)):
        total.addmm_(a, b)
    else:
        total.add_(product(a, b, onednn))


def by_onednn() -> dict[Any, Callable[..., Any]]:
    def mm(a: Tensor, b: Tensor) -> Any:
        return product(a, b, True).contiguous() if _suits_onednn(a, b) else NotImplemented

    return {torch.ops.aten.mm.default: mm}
