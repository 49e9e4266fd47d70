"""A model's outputs, apart from its objective. Generation, `step.outputs` and any new objective start from these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.primitive import Interpreter, Primitive
from ftrain.core.result import Result, is_loss
from ftrain.core.tree import Tree

PieceFunction = Callable[[Tree, Tree, Tree, Tensor | None], Tree]
Objective = Callable[[Tree, Tree], Tree]
"""`objective(outputs, batch)` returns a sum of losses and their count, perhaps with further sums or in a Result."""


@Primitive
def _outputs(result: Result) -> Result:
    """Marks where a model ends and its objective begins. The mark shows through wrappers, such as LoRA's."""
    return result


class _Found(BaseException):
    """The signal that ends a piece before its objective. It is no Exception, so that users' handlers let it pass."""


class _Finder(Interpreter):
    """An interpreter that stops a last piece where its objective begins.

    In a piece that computes its own loss, it records the logits given to each cross-entropy instead.
    """

    roles = ("outputs",)

    def __init__(self, batch: Tree) -> None:
        super().__init__()
        self.targets = batch.get("targets") if isinstance(batch, Mapping) else None
        self.logits: list[Tree] = []

    def primitive(self, primitive: Primitive, arguments: Mapping[str, Any]) -> Any:
        if primitive is _outputs:
            raise _Found(arguments["result"])
        if rule := self.rule_for(primitive):
            self.logits.append(rule(self, **arguments))
        return primitive(**arguments)

    def operator(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func is F.cross_entropy:
            # torch wants the classes in dimension 1, so callers flatten or transpose.
            logits = args[0].movedim(1, -1)
            is_flattened = self.targets is not None and logits.shape[:-1] == (self.targets.numel(),)
            self.logits.append(logits.unflatten(0, self.targets.shape) if is_flattened else logits)  # type: ignore[union-attr]
        return func(*args, **kwargs)


def outputs_of(last: PieceFunction) -> Callable[..., Result]:
    """Turns a model's last piece into one that returns the model's outputs, and not a loss."""

    def outputs(p: Tree, x: Tree, batch: Tree, key: Tensor | None) -> Result:
        try:
            with _Finder(batch) as finder:
                result = Result.of(last(p, x, batch, key))
        except _Found as found:
            return found.args[0]
        if is_loss(result.x) and not finder.logits:
            raise UserError(
                "This model has no outputs: its last piece makes a loss that is no cross-entropy. Have that piece "
                "return its outputs, and give the loss as Model(..., objective=...)."
            )
        return replace(result, x=finder.logits[0]) if is_loss(result.x) else result

    return named_like(last, outputs)


def scored(last: PieceFunction, objective: Objective) -> PieceFunction:
    """Returns a last piece that applies `objective` to the outputs of `last`, in place of any loss that it had."""
    outputs = outputs_of(last)

    def loss(p: Tree, x: Tree, batch: Tree, key: Tensor | None) -> Tree:
        result = _outputs(outputs(p, x, batch, key))
        result = result.followed_by(Result.of(objective(result.x, batch)))
        return result if result.losses or result.sums or result.statistics else result.x

    return named_like(last, loss)


def name_of_function(fn: Callable[..., Any]) -> str:
    """Returns the name of a function, or of the function inside a `functools.partial`."""
    return getattr(getattr(fn, "func", fn), "__name__", "piece")


def named_like(original: Callable[..., Any], wrapper: Any) -> Any:
    """Gives a wrapper the name by which messages and plans know the piece."""
    wrapper.__name__ = name_of_function(original)
    return wrapper
