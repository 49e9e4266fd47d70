"""Decoding on a mesh, with the weights where they lie: each token is one evaluation of the row so far."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.model import IGNORED
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.generation.sampling import Logits
from ftrain.runtime.step import Step
from ftrain.runtime.taps import logits_piece


def _at_target(x: Tensor, targets: Tensor) -> Tensor:
    """The one place that has a target, as a sum over all places, which any layout can split."""
    return (x * (targets != IGNORED)[..., None]).sum((0, 1))


class ShardedDecoder:
    def __init__(self, step: Step, state: State) -> None:
        *body, last = step.plan.model.pieces
        narrowed = logits_piece(last, _at_target)

        def logits(*arguments: Tree) -> Tree:
            return 0.0, 0, {"logits": narrowed.fn(*arguments)}

        model = replace(step.plan.model, pieces=[*body, replace(last, fn=logits)])
        self.step, self.state = Step(replace(step.plan, model=model), step.optimizer, step.world, None, False), state

    def __call__(self, prompt: Sequence[int], length: int) -> Logits:
        plan = self.step.plan
        multiple = 2 * plan.mesh.cp
        context = getattr(plan.model.config, "context", None)
        length = min(length + -length % multiple, context - context % multiple if context else length + multiple)
        if len(prompt) > length:
            raise UserError(f"The prompt has {len(prompt)} tokens, but the model has {length} positions. Shorten it.")
        tokens = torch.zeros(plan.mesh.data_ranks, length, dtype=torch.int64)
        tokens[0, : len(prompt)] = torch.tensor(prompt)
        for at in range(len(prompt), length + 1):
            targets = torch.full_like(tokens, IGNORED)
            targets[0, at - 1] = 0
            token = yield self.step.evaluate(self.state, {"tokens": tokens, "targets": targets})["logits"]
            tokens[0, at : at + 1] = token
