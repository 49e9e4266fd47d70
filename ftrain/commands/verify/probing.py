"""A step's activations and gradients, from a layout and from plain autograd, in one order and one form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ftrain.commands.verify.findings import Finding, finding
from ftrain.core import tree
from ftrain.core.model import step_seed
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan
from ftrain.runtime.forward_backward import Sums
from ftrain.runtime.parameters import whole
from ftrain.runtime.step import Step
from ftrain.runtime.taps import Taps

# A gradient that is zero by symmetry is only rounding noise, so the tolerance of each gradient also covers this share
# of the norm of its layer's largest.
_BESIDE_LARGEST = 0.01


@dataclass(frozen=True)
class Probe:
    """The activations, loss and gradients of one step, as full (unsharded) tensors.

    `inputs` has the input of each piece but the first, and `input_gradients` the mean loss's gradient for each.
    """

    inputs: Sequence[Tree[Tensor]]
    input_gradients: Sequence[Tree[Tensor]]
    loss: Tensor
    gradients: Mapping[str, Tensor]

    def findings(self, plan: Plan, step: int, tolerance: float) -> Iterator[Finding]:
        """Yields a Finding for each tensor, in the order of the forward pass and then the backward pass."""
        last = len(plan.reads) - 1
        for piece, x in enumerate(self.inputs):
            for path, values in tree.flatten(x, "output").items():
                yield finding(step, "activation", plan.model.piece_name(piece), path, values)
        yield finding(step, "loss", plan.model.piece_name(last), "the batch", self.loss)
        for piece in reversed(range(last + 1)):
            own = {path: g for path, g in self.gradients.items() if plan.tensors[path].readers[0] == piece}
            rounding = (
                tolerance * _BESIDE_LARGEST * max((float(g.norm().nan_to_num(0, 0)) for g in own.values()), default=0)
            )
            for path in reversed(own):
                yield finding(step, "gradient", plan.model.piece_name(piece), path, own[path], rounding)
            for path, values in tree.flatten(self.input_gradients[piece - 1], "input").items() if piece else ():
                yield finding(step, "gradient", plan.model.piece_name(piece), path, values)


def probe_layout(step: Step, state: State, batch: Tree) -> tuple[Probe | None, Tree[Tensor], Sums]:
    """Runs the forward and backward passes in the layout under test.

    All ranks must call it. It returns the Probe (None except on rank 0), and the gradients and metrics as `step.update`
    takes them.
    """
    taps = Taps(step.passes, lambda piece, gradient: True)
    means, grads = step.value_and_grad(state, batch, taps)
    divisor = float(means["count"].clamp(min=1) * state.metrics.get("loss_scale", 1))
    pieces = range(1, len(step.plan.reads))
    inputs = [on_rank_zero(step, taps.placed(piece, gradient=False)) for piece in pieces]
    sums = [on_rank_zero(step, taps.placed(piece, gradient=True)) for piece in pieces]
    probe = Probe(inputs, tree.map(lambda x: x / divisor, sums), means["loss"], tree.flatten(on_rank_zero(step, grads)))
    return probe if step.world.rank == 0 else None, grads, means


def on_rank_zero(step: Step, values: Tree[Tensor]) -> Tree[Tensor]:
    """Gathers each tensor to a full fp32 copy on rank 0's CPU. Other ranks hold one at a time, and keep none."""

    def one(x: Tensor) -> Tensor | None:
        full = whole(x)
        return full.to("cpu", torch.float32, copy=True) if step.world.rank == 0 else None

    return tree.map(one, values)


@torch.enable_grad()
def probe_reference(plan: Plan, params: Tree[Tensor], batch: Tree, seed: int, step: int) -> Probe:
    """Returns the Probe of one step under plain autograd, in one process and on the whole batch."""
    model = plan.model
    params = tree.map_with_path(lambda path, x: x.detach().requires_grad_(plan.tensors[path].trainable), params)
    rows, x, inputs = torch.arange(len(tree.leaves(batch)[0])), None, []
    losses: list[Tensor] = []
    for number, key in enumerate(model.row_keys(torch.tensor(step_seed(seed, step)), rows)):
        # A view is its own autograd node, so a tensor that a piece only passes on has a gradient at each boundary.
        inputs.append(x := tree.map(lambda each: each.view_as(each), x))
        for each in tree.leaves(x):
            each.requires_grad and each.retain_grad()
        x, terms = model.call(number, model.pieces[number].select(params), x, batch, key)
        losses += [terms.values[name] for name in terms.losses]
    count = terms.values["count"].clamp(min=1)
    (torch.stack(losses).sum() / count).backward()
    loss = terms.values["loss"] / count

    def gradient(x: Tensor) -> Tensor | None:
        return (torch.zeros_like(x) if x.grad is None else x.grad) if x.requires_grad else None

    return Probe(inputs[1:], tree.map(gradient, inputs[1:]), loss, tree.flatten(tree.map(gradient, params)))
