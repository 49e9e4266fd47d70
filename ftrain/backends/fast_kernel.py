"""The record of a fast kernel: where it runs, what it must compute, and the inputs on which that is checked."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.core.nodes import value

Capability = tuple[int, int]
"""An NVIDIA GPU's compute capability. Any other device has `NOT_NVIDIA`, which is below all of them."""
NOT_NVIDIA: Capability = (0, 0)

Variant = dict[str, Any]
"""The settings of a run that select a kernel's code: a "dtype", and others such as a head size.

Each is a dtype, a number, a flag, a string or a tuple of numbers.
"""


@dataclass(frozen=True)
class OnHost:
    """A tensor among a case's arguments that stays on the host, as a table's count does."""

    tensor: Tensor


@dataclass(frozen=True)
class Case:
    """One call on which a kernel must agree with its plain definition, in its results and in all that it writes."""

    function: Callable[..., Any]
    """One of the kernel's operators, or a function that calls them, perhaps through autograd."""
    arguments: tuple[Any, ...]
    """Their tensors are on the CPU. `function` gets copies on the device, with the same strides."""
    plain: Callable[..., Any] | None = None
    """What `function` must equal, if it is not an operator with a definition."""
    tolerance: float | None = None
    """The largest relative error of any row, if that of the results' dtypes does not suit."""


def dtype_variant(node: fx.Node) -> Variant:
    """Returns the variant of a call that depends only on its narrowest floating dtype of 16 bits or more."""
    dtype = torch.float32
    for operand in (node, *node.all_input_nodes):
        tensor = value(operand)
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize == 2:
            dtype = tensor.dtype
    return {"dtype": dtype}


@dataclass(frozen=True, kw_only=True, eq=False)
class FastKernel:
    """A kernel that is compared with its plain definition before a run uses it.

    List it in its backend's `kernels`, and trace it only where `backend.can_use(kernel)`.
    """

    name: str
    """What messages and `ftrain doctor` call it."""
    definitions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    """For each of its `ftrain::` operators, a function in plain torch with the same arguments, results and effects."""
    cases: Callable[..., Iterable[Case]]
    """Makes small awkward cases, forward and backward, given a variant as keywords. torch's generator is seeded."""
    runs_on: Callable[[Capability], bool] = lambda capability: True
    needs_triton: bool = False
    called_by: Collection[Any] = ()
    """Other operators that may run it, whose calls in a graph therefore count as uses too."""
    variant_of: Callable[[fx.Node], Variant | None] = dtype_variant
    """Gives the variant that a traced call runs, or None if that call does not use this kernel."""
    typical: Variant = field(default_factory=dict)
    """The variant that `ftrain doctor` checks. Its dtype is by default that of the device's precision."""

    def variant_in(self, node: fx.Node) -> Variant | None:
        """Returns the variant of this kernel that any node of a graph runs, or None."""
        if node.target in self.definitions or node.target in self.called_by:
            return self.variant_of(node)
        return None
