"""Primitives: functions with a plain meaning on whole tensors, which the compiler splits its own way."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor
from torch.overrides import wrap_torch_function

from ftrain.core.errors import UserError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def primitive(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets a TorchFunctionMode stand in for `fn`, as it can for torch's own functions."""
    return wrap_torch_function(lambda *args, **kwargs: (*args, *kwargs.values()))(fn)


@primitive
def constrain(x: Tensor, axes: str) -> Tensor:
    """Names the logical axes of an activation, as in "batch seq embed". Its value does not change."""
    if len(axes.split()) != x.ndim:
        raise UserError(f"constrain(x, {axes!r}) needs one name for each of x's {x.ndim} dimensions.")
    return x
