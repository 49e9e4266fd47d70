"""The forward and backward pass of the experts that one rank holds, on tokens that are sorted by expert.

Both are written out, since under ep they run inside an operator, where there is no autograd.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.backends.grouped import Groups
from ftrain.backends.sorting import Sorting
from ftrain.core.nodes import aten

Layer = Sequence[Tensor]
"""A stack of matrices, [expert, out, in], perhaps followed by the stacks of LoRA's A and B."""


@dataclass(frozen=True)
class ExpertPass:
    """A rank's experts at work on some tokens. `weights` are the stacks of gate, up and down, so many of each."""

    sorting: Sorting
    weights: Sequence[Tensor]
    counts: Sequence[int]
    kernel: str
    fuses: bool = False

    def expand(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gate's and the up projection's results for the sorted rows."""
        rows, (gate, up, _) = self.sorting.spread(x), self._layers(self.weights)
        return self._applied(gate, rows), self._applied(up, rows)

    def contract(self, gates: Tensor, g: Tensor, u: Tensor) -> Tensor:
        """Returns each token's weighted sum. Weighting the hidden units spares keeping the experts' outputs."""
        hidden = (F.silu(g) * u * self.sorting.of_picks(gates)).to(g.dtype)
        return self.sorting.collect(self._applied(self._layers(self.weights)[2], hidden), self.fuses)

    def gradients(
        self, dy: Tensor, x: Tensor, gates: Tensor, g: Tensor, u: Tensor, trained: Sequence[bool]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Returns the gradients of `x`, of `gates`, and of those weights that are `trained`."""
        sorting, groups, (gate, up, down) = self.sorting, self._groups, self._layers(self.weights)
        wanted, weight, opened = self._layers(trained), sorting.of_picks(gates), F.silu(g)
        active = opened * u
        pairs, d_down = self._backward(down, wanted[2], (active * weight).to(g.dtype), sorting.spread(dy))
        d_hidden = groups.products(pairs)
        d_gates = sorting.to_picks((d_hidden * active).sum(1, keepdim=True, dtype=gates.dtype))
        d_active, rows = (d_hidden * weight).to(g.dtype), sorting.spread(x)
        gate_pairs, d_gate = self._backward(gate, wanted[0], rows, aten.silu_backward(d_active * u, g))
        up_pairs, d_up = self._backward(up, wanted[1], rows, d_active * opened)
        dx = sorting.collect(groups.products([*gate_pairs, *up_pairs]), self.fuses)
        return dx, d_gates, [*d_gate, *d_up, *d_down]

    @property
    def _groups(self) -> Groups:
        return Groups(self.sorting.ends, self.kernel)

    def _layers(self, flat: Sequence[Any]) -> list[list[Any]]:
        rest = iter(flat)
        return [list(islice(rest, count)) for count in self.counts]

    def _inputs(self, layer: Layer, rows: Tensor) -> list[Tensor]:
        """Returns what each of a layer's stacks multiplies."""
        return [rows] if len(layer) == 1 else [rows, rows, self._groups.products([(rows, layer[1].mT)])]

    def _applied(self, layer: Layer, rows: Tensor) -> Tensor:
        pairs = [(x, stack.mT) for x, stack in zip(self._inputs(layer, rows), layer, strict=True)]
        return self._groups.products(pairs[::2])

    def _backward(
        self, layer: Layer, wanted: Sequence[bool], rows: Tensor, dy: Tensor
    ) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
        """Returns the products that add up to the gradient of `rows`, and the wanted gradients of the stacks."""
        outputs = [dy] if len(layer) == 1 else [dy, self._groups.products([(dy, layer[2])]), dy]
        each = zip(outputs, self._inputs(layer, rows), wanted, strict=True)
        return list(zip(outputs, layer[:2], strict=False)), [self._groups.outer(d, x) for d, x, keep in each if keep]


def with_gaps(gradients: Sequence[Tensor], trained: Sequence[bool]) -> list[Tensor | None]:
    """Returns one entry for each weight, as autograd wants them: its gradient, or None."""
    rest = iter(gradients)
    return [next(rest) if is_trained else None for is_trained in trained]


class AllExperts(torch.autograd.Function):
    """Experts that are all on this rank. Every shape is fixed, so the passes are traced, and the host never waits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gates: Tensor, choices: Tensor, settings: tuple, *weights: Tensor) -> Tensor:
        ctx.work = ExpertPass(Sorting.of(choices, len(weights[0])), weights, *settings)
        ctx.save_for_backward(x, gates, *(hidden := ctx.work.expand(x)))
        return ctx.work.contract(gates, *hidden)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_gates, gradients = ctx.work.gradients(dy, *ctx.saved_tensors, trained := ctx.needs_input_grad[4:])
        return dx, d_gates, None, None, *with_gaps(gradients, trained)
