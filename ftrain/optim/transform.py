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
    """An optimizer, or one stage of one, as a pair of pure functions over trees of tensors.

    The first transform of a chain gets the gradients; what the last returns is added to the weights. A tensor of the
    state is sharded like the parameter whose path ends its own. A scalar named "lr" is reported in the step's metrics.

    Args:
        name: The key under which a chain keeps this transform's state.
        init: `init(params)` returns the starting state, a tree of tensors.
        update: `update(updates, state, params)` returns `(updates, state)`. `updates` is a tree like `params`.

    Example:
        >>> def update(grads, state, params):
        ...     return ft.tree.map(lambda g: -0.5 * g.sign(), grads), state
        >>> sign_descent = ft.optim.Transform("sign", lambda params: {}, update)
        >>> sign_descent.update({"w": torch.tensor([3.0, -2.0])}, {}, {"w": torch.zeros(2)})
        ({'w': tensor([-0.5000,  0.5000])}, {})
    """

    name: str
    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def chain(*transforms: Transform, name: str = "chain") -> Transform:
    """Composes transforms, so that each gets the updates that the one before it returned.

    Args:
        *transforms: The stages, in the order in which they apply.
        name: The name of the result.

    Returns:
        A Transform whose state is a dict with each stage's state under its name. A repeated name gets "_2", "_3", ...

    Example:
        >>> optimizer = ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.sgd(0.5))
        >>> params = {"w": torch.zeros(2)}
        >>> updates, state = optimizer.update({"w": torch.tensor([3.0, 4.0])}, optimizer.init(params), params)
        >>> updates, list(state)
        ({'w': tensor([-0.3000, -0.4000])}, ['clip', 'sgd'])
    """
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
    """Gives different parameters different transforms, by their paths.

    Args:
        groups: A transform for each glob, such as `{"embed*": adamw(1e-2)}`. The first glob that matches counts.
        others: The transform of the parameters that no glob matches.

    Returns:
        A Transform whose state has the keys "others", "group1", "group2" and so on.
    """
    named = {"others": others, **{f"group{number}": each for number, each in enumerate(groups.values(), 1)}}

    def group_of(path: str) -> str:
        return next((f"group{n}" for n, glob in enumerate(groups, 1) if tree.matches(path, [glob])), "others")

    return partition("by_path", named, group_of)


def partition(name: str, transforms: Mapping[str, Transform], group_of: Callable[[str], str]) -> Transform:
    """Returns a transform that sends each tensor to `transforms[group_of(path)]`. The others see None in its place."""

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
    """Keeps an exponential moving average of the weights, starting from their first values. `averaged` reads it.

    Args:
        decay: The share of the old average that each step keeps.

    Returns:
        A Transform that passes its updates on unchanged. It must come last in a `chain`.
    """

    def update(updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        average = tree.map(lambda a, p, u: a + (1 - decay) * (p + u - a), state["average"], params, updates)
        return updates, {"average": average}

    return Transform("ema", lambda params: {"average": tree.map(torch.clone, params)}, update)


def averaged(state: State) -> State:
    """Puts `ema`'s moving average in place of a state's weights, to evaluate, generate or save with it.

    Args:
        state: A state whose optimizer ends in `ema`.

    Returns:
        A State that shares its memory with `state`.
    """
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
    """Adds up scalars. It is an operator of its own, so that the compiler can find each `tree_sum` in a trace."""
    return torch.stack(terms).sum()


add_up.register_fake(lambda terms: terms[0].new_empty(()))


def tree_sum(values: Tree[Tensor]) -> Tensor:
    """Sums every element of every leaf, over all shards and pipeline stages, counting each element once.

    Args:
        values: A tree of tensors of any shapes, such as the gradients inside a Transform's `update`.

    Returns:
        An fp32 scalar.
    """
    return add_up([leaf.sum(dtype=torch.float32) for leaf in tree.leaves(values)] or [torch.zeros(())])


def global_norm(values: Tree[Tensor]) -> Tensor:
    """Computes the L2 norm of all of a tree's elements together, over all shards and pipeline stages.

    Args:
        values: A tree of tensors of any shapes, such as the gradients inside a Transform's `update`.

    Returns:
        An fp32 scalar.
    """
    return tree_sum(tree.map(lambda x: x * x, values)).sqrt()
