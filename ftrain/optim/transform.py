"""What an optimizer is, how two compose, and the one way to sum over a whole tree."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ftrain.core import tree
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


@torch.library.custom_op("ftrain::add_up", mutates_args=())
def add_up(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum()


add_up.register_fake(lambda terms: terms[0].new_empty(()))


def tree_sum(values: Tree[Tensor]) -> Tensor:
    """The sum of every element of every leaf, over all shards and stages, each counted once."""
    return add_up([leaf.sum(dtype=torch.float32) for leaf in tree.leaves(values)])


def global_norm(values: Tree[Tensor]) -> Tensor:
    return tree_sum(tree.map(lambda x: x * x, values)).sqrt()
