"""Everything that a run is, between two steps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.torch_internals import pytree
from ftrain.core.tree import Node, Tree

_DONATED = ("params", "opt")


@dataclass(frozen=True, eq=False)
class State(Node):
    """A pytree. `step` counts the steps taken, and `metrics` describes the last of them."""

    params: Tree[Tensor]
    opt: Tree[Tensor]
    step: int
    metrics: dict[str, Tensor]
    seed: int

    @property
    def is_opened(self) -> bool:
        """Whether anyone has read `params`."""
        return "_opened" in vars(self)

    def donate(self) -> None:
        """Gives up the tensors that the next state has taken over."""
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
