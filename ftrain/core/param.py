"""A parameter's declaration: its logical axes, their sizes, and how its values start."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from math import prod, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftrain.core import keys
from ftrain.core.box import Box
from ftrain.core.errors import UserError

Init = float | Tensor | Callable[[Tensor], Tensor]
"""A parameter's starting values: a constant, a tensor, or an elementwise function of uniform values in (-1, 1)."""


def normal(std: float) -> Init:
    """Starts a Param from a normal distribution with mean 0.

    Args:
        std: The standard deviation.

    Returns:
        A value for `Param`'s first argument, `init`.
    """
    return lambda u: torch.erfinv(u) * (std * sqrt(2))


def uniform(bound: float) -> Init:
    """Starts a Param from a uniform distribution around 0.

    Args:
        bound: The values lie between `-bound` and `bound`.

    Returns:
        A value for `Param`'s first argument, `init`.
    """
    return lambda u: u * bound


class Sides(NamedTuple):
    """A tensor's dimensions, grouped so that it reads as a stack of matrices that each map inputs to outputs."""

    stacked: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        """The permutation that puts the stacked dimensions first, then the outputs, then the inputs."""
        return *self.stacked, *self.outputs, *self.inputs


@dataclass(frozen=True, init=False)
class Param:
    """Declares a parameter. Its axes' names decide how a mesh splits it.

    Args:
        init: How it starts: a constant, a tensor, `ft.normal(std)` or `ft.uniform(bound)`. The default is
            `ft.normal(0.02)`.
        **sizes: Its logical axes, in order, with their sizes.

    Example:
        >>> ft.Param(mlp=704, embed=256).shape
        (704, 256)
        >>> ft.Param(d_model=64, heads=4, head_dim=16).maps("heads head_dim -> d_model").sides
        Sides(stacked=(), outputs=(0,), inputs=(1, 2))
    """

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    init: Init
    declared_sides: Sides | None = None
    update: Callable[[Tensor, Any], Tensor] | None = None

    def __init__(self, init: Init | None = None, /, **sizes: int) -> None:
        for axis, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise UserError(f"The axis {axis!r} of a Param has size {size!r}. Give a positive integer.")
        if isinstance(init, Tensor) and init.shape != tuple(sizes.values()):
            raise UserError(
                f"A Param with the axes {sizes} starts from a tensor of shape {list(init.shape)}. Make them agree."
            )
        vars(self).update(axes=tuple(sizes), shape=tuple(sizes.values()), init=normal(0.02) if init is None else init)

    def maps(self, pattern: str) -> "Param":
        """Declares which axes are a matrix's inputs and which its outputs, as Muon and LoRA need to know.

        Args:
            pattern: "inputs -> outputs", such as "heads head_dim -> embed". Any other axis stacks separate matrices.

        Returns:
            The same Param, with that declared.
        """
        left, arrow, right = pattern.partition("->")
        inputs, outputs = left.split(), right.split()
        named = [*inputs, *outputs]
        if not (arrow and inputs and outputs) or len(set(named) & set(self.axes)) != len(named):
            raise UserError(f'maps({pattern!r}) must be "inputs -> outputs", each of {list(self.axes)} at most once.')
        parts = [axis for axis in self.axes if axis not in named], outputs, inputs
        return self._with(declared_sides=Sides(*(tuple(sorted(map(self.axes.index, part))) for part in parts)))

    def updated_by(self, rule: Callable[[Tensor, Any], Tensor]) -> "Param":
        """Makes this a parameter that has no gradient, and changes by a rule of its own, such as a running mean.

        It stays in fp32, replicated on every rank of its stage, and the optimizer does not see it.

        Args:
            rule: `rule(value, statistics)` returns the next value. It runs once a step, on the sums over the whole
                batch of what the pieces gave as this parameter's `Result.statistics`.

        Returns:
            The same Param, with that rule.
        """
        return self._with(update=rule)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def holds_experts(self) -> bool:
        """Whether this is a stack of matrices along a first axis named "expert", which ep splits."""
        return len(self.axes) > 2 and self.axes[0] == "expert"

    @property
    def sides(self) -> Sides:
        """The dimensions that are this tensor's inputs and outputs, as `maps` declared them or else by convention.

        By convention the outputs come first. With more than two axes, one named "expert" stacks separate matrices, and
        "embed", which must be first or last, is a side by itself.
        """
        if self.declared_sides:
            return self.declared_sides
        stacked = tuple(dim for dim, axis in enumerate(self.axes) if axis == "expert" and len(self.axes) > 2)
        rest = tuple(dim for dim in range(len(self.axes)) if dim not in stacked)
        if len(rest) > 2 and "embed" not in (self.axes[rest[0]], self.axes[rest[-1]]):
            raise UserError(
                f"Muon and LoRA cannot tell which of the axes {list(self.axes)} are a matrix's inputs. "
                'Declare that: Param(...).maps("inputs -> outputs").'
            )
        cut = 1 if self.axes[rest[0]] == "embed" else -1
        return Sides(stacked, rest[:cut], rest[cut:])

    def sizes(self, dims: Iterable[int]) -> dict[str, int]:
        """Returns the names and sizes of these dimensions."""
        return {self.axes[dim]: self.shape[dim] for dim in dims}

    def starting_at(self, values: Tensor) -> "Param":
        """Returns a copy of this Param that starts from the tensor `values`."""
        return self._with(init=values)

    def _with(self, **changes: Any) -> "Param":
        vars(changed := copy(self)).update(changes)
        return changed

    def fill(self, shard: Tensor, box: Box, seed: int, path: str, at_once: int = 1 << 16) -> None:
        """Writes the starting values of `box` into `shard`, at a cost that depends on the box alone."""
        if isinstance(self.init, Tensor):
            shard.copy_(self.init[box.slices])
            return
        if not callable(self.init):
            shard.fill_(self.init)
            return
        key = keys.key(seed, "init", path, device=shard.device)
        for band in box.bands(at_once):
            values = keys.signed_uniform(key, band.indices(self.shape, shard.device))
            shard[band.within(box).slices] = self.init(values)
