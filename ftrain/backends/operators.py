"""Our own torch operators: how a function becomes one, and what a call of each costs."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftrain.backends.collectives import Wire
from ftrain.core.nodes import aten, value
from ftrain.primitives.masks import AttentionOptions


class Work(NamedTuple):
    """What one call of an operator does, as the cost model counts it."""

    flops: float = 0
    attention_flops: float = 0
    surplus_flops: float = 0
    """The part of `flops` and `attention_flops` that repeats the forward pass."""
    traffic: int = 0
    """The bytes that are read and written by work other than matrix products."""
    workspace: int = 0
    """The bytes of scratch memory that the call holds while it runs, beside its results."""
    wires: Sequence[tuple[Wire, int]] = ()
    """The call's collectives, each with the bytes of one element."""


WORK: dict[Any, Callable[[fx.Node], Work]] = {}
"""The function that gives a call's cost, for each operator that does more than pass over its tensors once."""
PRODUCTS: set[Any] = set()
"""The operators whose results are too expensive to recompute in a backward pass."""
BLOCKING_COLLECTIVES: set[Any] = set()
"""The operators that run a collective to its end. Each takes its group's name last, and the previous as `after`."""
WAITING: set[Any] = set()
"""The operators in which the host waits for a value from the device."""

_library = torch.library.Library("ftrain", "FRAGMENT")


def operator(
    fn: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
    work: Callable[[fx.Node], Work] = lambda node: Work(),
    is_product: bool = True,
    name: str | None = None,
) -> Any:
    """Makes `fn` an operator, with less cost per call than torch.library.custom_op has.

    `fake` gives the shapes of its results. There is no autograd: graphs hold their own backward.
    """
    name = name or fn.__name__.lstrip("_")
    _library.define(name + torch.library.infer_schema(fn, mutates_args=mutates))
    _library.impl(name, fn, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ftrain::{name}", fake, lib=_library)
    made = getattr(torch.ops.ftrain, name).default
    WORK[made] = work
    PRODUCTS.update([made] if is_product else [])
    return made


def is_on_host(node: fx.Node) -> bool:
    return isinstance(value(node), Tensor) and value(node).is_cpu


def is_on_device(node: fx.Node) -> bool:
    """Returns whether a node's value is a tensor on an accelerator."""
    return isinstance(value(node), Tensor) and not value(node).is_cpu


def product_flops(a: Any, b: Any) -> float:
    """Returns the FLOPs of the matrix product of two nodes."""
    left: Tensor = value(a)
    return 2.0 * prod(left.shape) * value(b).shape[-1]


def attention_work(pairs: float, is_backward: bool) -> Work:
    """Returns the cost of one pass of attention. A backward pass recomputes the scores.

    `pairs` is the number of elements in the queries, times the number of keys that each query sees.
    """
    return Work(attention_flops=10 * pairs, surplus_flops=2 * pairs) if is_backward else Work(attention_flops=4 * pairs)


def _shapes(node: fx.Node) -> list[torch.Size]:
    return [value(each).shape for each in node.args if isinstance(each, fx.Node) and isinstance(value(each), Tensor)]


def _fused_attention(is_backward: bool, node: fx.Node) -> Work:
    q, k = _shapes(node)[is_backward:][:2]
    options = AttentionOptions(causal=any(each is True for each in node.args))
    return attention_work(prod(q) * options.keys_seen(k[2]), is_backward)


def _convolution_backward(node: fx.Node) -> Work:
    dy, _, weight, *_ = _shapes(node)
    return Work(2 * prod(dy) * prod(weight[1:]) * sum(node.args[-1][:2]))  # type: ignore[index, arg-type]


_FUSED_ATTENTION = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_OF_TORCH: dict[str, Callable[[fx.Node], Work]] = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm"), lambda node: Work(product_flops(*node.args[:2]))),
    **dict.fromkeys(("addmm", "baddbmm"), lambda node: Work(product_flops(*node.args[1:3]))),
    "convolution": lambda node: Work(2 * value(node).numel() * prod(_shapes(node)[1][1:])),
    "convolution_backward": _convolution_backward,
    **{f"_scaled_dot_product_{kind}": partial(_fused_attention, False) for kind in _FUSED_ATTENTION},
    **{f"_scaled_dot_product_{kind}_backward": partial(_fused_attention, True) for kind in _FUSED_ATTENTION},
}
WORK.update({getattr(aten, name).default: work for name, work in _OF_TORCH.items()})
PRODUCTS.update(WORK)
