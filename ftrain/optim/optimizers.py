"""Clipping, AdamW and SGD, each equal to its namesake in torch; and AGD."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ftrain.core import tree
from ftrain.core.tree import Tree
from ftrain.optim.schedules import Schedule, constant
from ftrain.optim.transform import Transform, global_norm

VECTORS = "<vectors>"
"""The entry of `no_decay` that stands for every tensor of fewer than two dimensions."""
NO_DECAY = ("*norm*", "*bias", VECTORS)
"""The default `no_decay`: norms, biases, and all other vectors, since a module's norms may have any name."""

Direction = Callable[[Tree, Tree, Tensor], tuple[Tree, Tree]]
"""A function `(gradients, moments, t) -> (direction, new moments)`, where `t` counts the updates from 1."""


def clip_by_global_norm(limit: float) -> Transform:
    """Scales all gradients by one factor, so that their global norm is at most `limit`.

    Args:
        limit: The largest norm that is left unchanged.

    Returns:
        A Transform, which goes before the optimizer in a `chain`.
    """

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        factor = (limit / (global_norm(grads) + 1e-6)).clamp(max=1.0)
        return tree.map(lambda g: g * factor, grads), state

    return Transform("clip", lambda params: {}, update)


def adamw(
    lr: float | Schedule,
    betas: Sequence[float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.1,
    no_decay: Sequence[str] = NO_DECAY,
) -> Transform:
    """Makes AdamW, which is Adam with decoupled weight decay.

    Args:
        lr: The learning rate, or a schedule such as `cosine(...)`.
        betas: The decay rates of the gradient's running mean and of its running mean square.
        eps: Added to the root of the mean square.
        weight_decay: Each step takes `lr * weight_decay` of a weight off it.
        no_decay: Globs of the paths that are not decayed. The default covers norms, biases and all other vectors.

    Returns:
        A Transform.

    Example:
        >>> optimizer, params = ft.optim.adamw(0.1), {"w": torch.zeros(2)}
        >>> updates, state = optimizer.update({"w": torch.tensor([3.0, -0.5])}, optimizer.init(params), params)
        >>> updates
        {'w': tensor([-0.1000,  0.1000])}
    """
    beta1, beta2 = betas

    def direction(grads: Tree, moments: Tree, t: Tensor) -> tuple[Tree, Tree]:
        mean = tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, moments["mean"], grads)
        square = tree.map(lambda v, g: beta2 * v + (1 - beta2) * (g * g), moments["square"], grads)
        unbias_mean, unbias_root = 1 / _bias_correction(beta1, t), _bias_correction(beta2, t).rsqrt()
        steps = tree.map(lambda m, v: m * unbias_mean / (v.sqrt() * unbias_root + eps), mean, square)
        return steps, {"mean": mean, "square": square}

    return descend("adamw", direction, ("mean", "square"), lr, weight_decay, no_decay)


def sgd(
    lr: float | Schedule, momentum: float = 0.0, weight_decay: float = 0.0, no_decay: Sequence[str] = NO_DECAY
) -> Transform:
    """Makes stochastic gradient descent, with optional momentum.

    Args:
        lr: The learning rate, or a schedule.
        momentum: The share of the old velocity that each step keeps. With 0, no velocity is stored.
        weight_decay: Decoupled decay, as in AdamW: it does not pass through the momentum.
        no_decay: Globs of the paths that are not decayed.

    Returns:
        A Transform.
    """

    def direction(grads: Tree, moments: Tree, t: Tensor) -> tuple[Tree, Tree]:
        if not momentum:
            return grads, {}
        velocity = tree.map(lambda v, g: momentum * v + g, moments["velocity"], grads)
        return velocity, {"velocity": velocity}

    return descend("sgd", direction, ("velocity",) if momentum else (), lr, weight_decay, no_decay)


def agd(
    lr: float | Schedule,
    betas: Sequence[float] = (0.9, 0.999),
    delta: float = 1e-5,
    weight_decay: float = 0.0,
    no_decay: Sequence[str] = NO_DECAY,
) -> Transform:
    """Makes AGD (arXiv 2312.01658): like Adam, but scaled by how much the mean gradient changes between steps.

    Args:
        lr: The learning rate, or a schedule.
        betas: The decay rates of the gradient's running mean, and of the running mean square of that mean's change.
        delta: The least value of the denominator. Where it applies, a step is one of SGD with momentum.
        weight_decay: Decoupled decay, as in AdamW.
        no_decay: Globs of the paths that are not decayed.

    Returns:
        A Transform.
    """
    beta1, beta2 = betas

    def direction(grads: Tree, moments: Tree, t: Tensor) -> tuple[Tree, Tree]:
        now, before, root = (
            1 / _bias_correction(beta1, t),
            1 / _bias_correction(beta1, (t - 1).clamp(min=1)),
            _bias_correction(beta2, t).sqrt(),
        )
        mean = tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, moments["mean"], grads)
        square = tree.map(
            lambda b, new, old: beta2 * b + (1 - beta2) * (new * now - old * before) ** 2,
            moments["square"],
            mean,
            moments["mean"],
        )
        steps = tree.map(lambda m, b: m * now / (b.sqrt() / root).clamp(min=delta), mean, square)
        return steps, {"mean": mean, "square": square}

    return descend("agd", direction, ("mean", "square"), lr, weight_decay, no_decay)


def descend(
    name: str,
    direction: Direction,
    moments: Sequence[str],
    lr: float | Schedule,
    weight_decay: float,
    no_decay: Sequence[str],
) -> Transform:
    """Makes an optimizer that steps against a direction at the scheduled rate, with decoupled weight decay.

    Args:
        name: The Transform's name.
        direction: `direction(grads, moments, t)` returns a tree like `grads` and a dict of the new moments. `moments`
            has the old ones by name, and the scalar tensor `t` counts the updates from 1.
        moments: The names of the moments. Each is a tree like the parameters, and starts at zero.
        lr: The learning rate, or a schedule.
        weight_decay: Decoupled decay, as in AdamW.
        no_decay: Globs of the paths that are not decayed.

    Returns:
        A Transform, whose state holds "count", "lr" and the moments.
    """
    schedule = lr if callable(lr) else constant(lr)

    def init(params: Tree) -> Tree:
        zeros = {moment: tree.map(torch.zeros_like, params) for moment in moments}
        return {"count": torch.zeros((), dtype=torch.int64), "lr": torch.zeros(()), **zeros}

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        rate, count = torch.zeros_like(state["lr"]) + schedule(state["count"]), state["count"] + 1
        steps, following = direction(grads, state, count)

        def change(path: str, step: Tensor, weight: Tensor) -> Tensor:
            is_spared = tree.matches(path, no_decay) or (weight.ndim < 2 and VECTORS in no_decay)
            decays = weight_decay and not is_spared
            return -rate * (step + weight_decay * weight if decays else step)

        return tree.map_with_path(change, steps, params), {"count": count, "lr": rate, **following}

    return Transform(name, init, update)


def _bias_correction(beta: float, t: Tensor) -> Tensor:
    """Returns `1 - beta ** t`, without the cancellation that fp32 suffers for a beta near 1."""
    return -torch.expm1(t * torch.log1p(torch.full_like(t, beta - 1, dtype=torch.float32)))
