"""Makes a function a torch operator, with less cost per call than torch.library.custom_op has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_library = torch.library.Library("ftrain", "FRAGMENT")


def operator(fn: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Any:
    """`fake` gives the shapes of `fn`'s results. There is no autograd: graphs hold their own backward."""
    name = fn.__name__.lstrip("_")
    _library.define(name + torch.library.infer_schema(fn, mutates_args=mutates))
    _library.impl(name, fn, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ftrain::{name}", fake, lib=_library)
    return getattr(torch.ops.ftrain, name).default
