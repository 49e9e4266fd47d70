"""What an optimizer is, how two compose, and the one way to sum over a whole tree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.core.tree import Tree


@dataclass(frozen=True)
class Transform:
    """`init(params) -> state` and `update(updates, state, params) -> (updates, state)`.

    The first transform of a chain gets the gradients; what the last returns is added to the weights.
    A tensor of the state is sharded like the parameter whose path ends its own. A scalar named "lr"
    is reported in the step's metrics.
    """

    name: str
    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def chain(*transforms: Transform, name: str = "chain") -> Transform:
    """Applies `transforms` in turn. Each one's state is kept under its name."""
    named: dict[str, Transform] = {}
    for transform in transforms:
        repeats = sum(other.name == transform.name for other in named.values())
        named[f"{transform.name}_{repeats + 1}" if repeats else transform.name] = transform

    def update(updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        following = {}
        for key, transform in named.items():
            updates, following[key] = transform.update(updates, state[key], params)
        return updates, following

    return Transform(name, lambda params: {key: t.init(params) for key, t in named.items()}, update)


def by_path(groups: Mapping[str, Transform], others: Transform) -> Transform:
    """Each tensor goes to the first of `groups` whose glob matches its path, and else to `others`."""
    named = {"others": others, **{f"group{number}": each for number, each in enumerate(groups.values(), 1)}}

    def group_of(path: str) -> str:
        return next((f"group{n}" for n, glob in enumerate(groups, 1) if tree.matches(path, [glob])), "others")

    return partition("by_path", named, group_of)


def partition(name: str, transforms: Mapping[str, Transform], group_of: Callable[[str], str]) -> Transform:
    """Each transform sees its own tensors, and None in the place of the others."""

    def only(group: str, values: Tree) -> Tree:
        return tree.map_with_path(lambda path, x: x if group_of(path) == group else None, values)

    def update(updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        found: dict[str, Tensor] = {}
        following = {}
        for group, transform in transforms.items():
            own, following[group] = transform.update(only(group, updates), state[group], only(group, params))
            found |= tree.flatten(own)
        return tree.map_with_path(lambda path, _: found[path], updates), following

    return Transform(
        name, lambda params: {group: t.init(only(group, params)) for group, t in transforms.items()}, update
    )


def ema(decay: float = 0.999) -> Transform:
    """A moving average of the weights, which starts at the first ones. It goes last in a chain; `averaged` reads it."""

    def update(updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        average = tree.map(lambda a, p, u: a + (1 - decay) * (p + u - a), state["average"], params, updates)
        return updates, {"average": average}

    return Transform("ema", lambda params: {"average": tree.map(torch.clone, params)}, update)


def averaged(state: State) -> State:
    """`state` with `ema`'s average as its weights, to evaluate, generate or save. It shares their memory."""
    averages = {
        path.partition("ema.average.")[2]: x for path, x in tree.flatten(state.opt).items() if "ema.average." in path
    }
    if not averages:
        raise UserError("This state has no moving average. End the optimizer's chain with ft.optim.ema().")

    def placed_like(path: str, weight: Tensor) -> Tensor:
        average = averages.get(path, weight)
        return average.redistribute(placements=weight.placements) if hasattr(weight, "placements") else average

    return replace(state, params=tree.map_with_path(placed_like, state.params))


@torch.library.custom_op("ftrain::add_up", mutates_args=())
def add_up(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum()


add_up.register_fake(lambda terms: terms[0].new_empty(()))


def tree_sum(values: Tree[Tensor]) -> Tensor:
    """The sum of every element of every leaf, over all shards and stages, each counted once."""
    return add_up([leaf.sum(dtype=torch.float32) for leaf in tree.leaves(values)] or [torch.zeros(())])


def global_norm(values: Tree[Tensor]) -> Tensor:
    return tree_sum(tree.map(lambda x: x * x, values)).sqrt()
