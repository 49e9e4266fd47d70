"""Our own torch operators: how a function becomes one, and what a call of each costs."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftrain.backends.collectives import Wire
from ftrain.core.nodes import value


class Work(NamedTuple):
    """What one call of an operator does, as the cost model counts it."""

    flops: float = 0
    attention_flops: float = 0
    surplus_flops: float = 0
    """The part of those two that repeats the forward pass."""
    traffic: int = 0
    """Bytes that work other than products reads and writes."""
    workspace: int = 0
    """Bytes that it holds while it runs, beside its results."""
    wires: Sequence[tuple[Wire, int]] = ()
    """Its collectives, each with the bytes of an element."""


WORK: dict[Any, Callable[[fx.Node], Work]] = {}

BLOCKING_COLLECTIVES: set[Any] = set()
"""Operators that run a whole collective. Each takes the one before it as `after`, and its group's name last."""

_library = torch.library.Library("ftrain", "FRAGMENT")


def operator(
    fn: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
    work: Callable[[fx.Node], Work] = lambda node: Work(),
) -> Any:
    """Makes `fn` an operator, with less cost per call than torch.library.custom_op has.

    `fake` gives the shapes of its results. There is no autograd: graphs hold their own backward.
    """
    name = fn.__name__.lstrip("_")
    _library.define(name + torch.library.infer_schema(fn, mutates_args=mutates))
    _library.impl(name, fn, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ftrain::{name}", fake, lib=_library)
    made = getattr(torch.ops.ftrain, name).default
    WORK[made] = work
    return made


def product_flops(a: Any, b: Any) -> float:
    """Those of the product of two nodes."""
    left: Tensor = value(a)
    return 2.0 * prod(left.shape) * value(b).shape[-1]


def attention_work(pairs: float, is_backward: bool) -> Work:
    """`pairs` is the queries' elements times the keys that each sees. A backward pass makes the scores again."""
    return Work(attention_flops=10 * pairs, surplus_flops=2 * pairs) if is_backward else Work(attention_flops=4 * pairs)
