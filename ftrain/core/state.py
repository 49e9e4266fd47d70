"""The state of a run between two steps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.torch_internals import pytree
from ftrain.core.tree import Node, Tree

_DONATED = ("params", "opt")


@dataclass(frozen=True, eq=False)
class State(Node):
    """The state of a run between two steps. It is a pytree, made by `init` and by each call of `step`.

    Args:
        params: The weights, as a tree like the model's `params`. On a mesh they are DTensors; `ft.whole` gathers them.
        opt: The optimizer's state, as a tree of tensors. It is empty without an optimizer.
        step: The number of steps taken.
        metrics: The last step's figures by name, such as the scalars "loss" and "grad_norm".
        seed: The run's seed, which with `step` decides dropout and stochastic rounding.
    """

    params: Tree[Tensor]
    opt: Tree[Tensor]
    step: int
    metrics: dict[str, Tensor]
    seed: int

    @property
    def is_opened(self) -> bool:
        """Whether `params` has been read, after which the weights may have been changed in place."""
        return "_opened" in vars(self)

    def donate(self) -> None:
        """Drops `params` and `opt`, whose memory the next state has taken over. Reading them then raises."""
        for field in _DONATED:
            vars(self).pop(field, None)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> object:
            if name == "params":
                vars(self)["_opened"] = True
            return super().__getattribute__(name)

        def __getattr__(self, name: str) -> NoReturn:
            if name in _DONATED:
                raise UserError(
                    "This state was donated to step(), which reused its memory. "
                    "Use the state that step() returned, or compile with donate=False."
                )
            raise AttributeError(name)


pytree.register_dataclass(State)
