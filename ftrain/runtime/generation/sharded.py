"""Decoding on a mesh, with the weights where they lie: each token is one evaluation of the row so far."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.core.errors import UserError
from ftrain.core.model import IGNORED
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.runtime.generation.cached import NO_LANGUAGE_MODEL
from ftrain.runtime.generation.sampling import Logits
from ftrain.runtime.step import Step


class _AtTarget(TorchFunctionMode):
    """The logits at the one place that has a target, as a sum over all places, which any layout can split."""

    logits: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.cross_entropy:
            return func(*args, **(kwargs or {}))
        x, head, targets = args
        self.logits = nn.linear((x * (targets != IGNORED)[..., None]).sum((0, 1)), head)
        return self.logits.sum(), (targets != IGNORED).sum()


class ShardedDecoder:
    def __init__(self, step: Step, state: State) -> None:
        *body, last = step.plan.model.pieces

        def logits(*arguments: Tree) -> Tree:
            with _AtTarget() as mode:
                total, count, *_ = last.fn(*arguments)
            if mode.logits is None:
                raise UserError(NO_LANGUAGE_MODEL)
            return total, count, {"logits": mode.logits}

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
