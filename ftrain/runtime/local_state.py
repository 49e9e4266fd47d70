"""A state as a rank works on it: plain tensors that a step changes in place, and their compute copies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from weakref import ref

import torch
from torch import Tensor

from ftrain.core import tree
from ftrain.core.state import State
from ftrain.core.torch_internals import clone_each, copy_each, version
from ftrain.core.tree import Tree
from ftrain.plan.plan import Plan
from ftrain.runtime.weights import Paths, Stacked
from ftrain.runtime.world import World


@dataclass(frozen=True)
class LocalState:
    """This rank's shards of a state's weights and optimizer state, as plain tensors by path."""

    trained: dict[str, Tensor]
    frozen: dict[str, Tensor]
    """The frozen weights. No step writes them, so all copies of the state share them."""
    opt: dict[str, Tensor]

    @property
    def params(self) -> dict[str, Tensor]:
        return self.trained | self.frozen

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.written, *self.frozen.values()]

    @property
    def written(self) -> list[Tensor]:
        """The tensors that a step changes."""
        return [*self.trained.values(), *self.opt.values()]

    def copied(self, into: "LocalState | None" = None) -> "LocalState":
        """Returns a copy of this state, in new memory or in that of `into`."""
        if into:
            copy_each([*(into.trained[p] for p in self.trained), *(into.opt[p] for p in self.opt)], self.written)
            return replace(into, frozen=self.frozen)
        copies = iter(clone_each(self.written))
        return LocalState(
            {path: next(copies) for path in self.trained}, self.frozen, {p: next(copies) for p in self.opt}
        )


class KeptCopies:
    """Compute copies that last from step to step. The update writes them, which spares the next step its casts."""

    def __init__(self, plan: Plan, world: World, stacks: Iterable[Stacked]) -> None:
        self.stacks: dict[Paths, Tensor] = {}
        self.by_path: dict[str, Tensor] = {}
        for each in stacks:
            tensor = plan.tensors[each.paths[0]]
            if plan.keeps_copy(tensor) and world.place["pp"] in tensor.owners:
                copy = torch.empty(each.stack.shape, dtype=plan.precision.compute, device=world.device)
                self.stacks[each.paths] = copy
                self.by_path |= each.parts(copy)
        self._state: ref[State] | None = None
        self._stamp: Sequence[object] = ()
        self._weights: Sequence[Tensor] = ()

    def may_be_of(self, state: State) -> bool:
        """Returns whether the last update gave `state`, and nobody has since read its weights to change them."""
        return self._state is not None and self._state() is state and not state.is_opened

    def bring_up_to(self, params: Tree[Tensor], held: LocalState, may_be_fresh: bool) -> None:
        """Casts the weights into the copies again, unless the last update wrote them from these same weights."""
        self._state, weights = None, tree.leaves(params) if self.by_path else []
        if not may_be_fresh or self._stamp != _stamp(weights):
            copy_each(list(self.by_path.values()), [held.trained[path] for path in self.by_path])
        self._weights = weights

    def note(self, state: State) -> None:
        """Records that the update has just written the copies, along with the weights of `state`."""
        self._state, self._stamp, self._weights = ref(state), _stamp(self._weights), ()


def _stamp(weights: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Returns the tensors' ids and versions, which reveal a write through a tensor kept from an earlier state."""
    return [(id(x), version(x)) for x in weights]
