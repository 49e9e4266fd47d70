"""Clipping, AdamW and SGD, each equal to its namesake in torch; and AGD."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ftrain.core import tree
from ftrain.core.tree import Tree
from ftrain.optim.schedules import Schedule, constant
from ftrain.optim.transform import Transform, global_norm

VECTORS = "<vectors>"
"""Among the globs of `no_decay`, this stands for every tensor of fewer than two dimensions."""
NO_DECAY = ("*norm*", "*bias", VECTORS)
"""The default spares every vector too, since a module's norms go by any name."""

Direction = Callable[[Tree, Tree, Tensor], tuple[Tree, Tree]]
"""(gradients, moments, this update's number from 1) -> (direction, new moments)"""


def clip_by_global_norm(limit: float) -> Transform:
    """Scales all gradients alike, so that their norm is at most `limit`."""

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
    """AdamW. Tensors whose paths match a glob in `no_decay` are not decayed."""
    beta1, beta2 = betas

    def direction(grads: Tree, moments: Tree, t: Tensor) -> tuple[Tree, Tree]:
        mean = tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, moments["mean"], grads)
        square = tree.map(lambda v, g: beta2 * v + (1 - beta2) * (g * g), moments["square"], grads)
        unbias_mean, unbias_root = 1 / _filled(beta1, t), _filled(beta2, t).rsqrt()
        steps = tree.map(lambda m, v: m * unbias_mean / (v.sqrt() * unbias_root + eps), mean, square)
        return steps, {"mean": mean, "square": square}

    return descend("adamw", direction, ("mean", "square"), lr, weight_decay, no_decay)


def sgd(
    lr: float | Schedule, momentum: float = 0.0, weight_decay: float = 0.0, no_decay: Sequence[str] = NO_DECAY
) -> Transform:
    """Gradient descent. As in AdamW, the decay does not pass through the momentum."""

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
    """AGD (arXiv 2312.01658): as Adam, but scaled by how much the mean gradient changes from step to step."""
    beta1, beta2 = betas

    def direction(grads: Tree, moments: Tree, t: Tensor) -> tuple[Tree, Tree]:
        now, before, root = 1 / _filled(beta1, t), 1 / _filled(beta1, (t - 1).clamp(min=1)), _filled(beta2, t).sqrt()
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
    """Steps against `direction` at the scheduled rate, with decoupled decay. Moments start at zero."""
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


def _filled(beta: float, t: Tensor) -> Tensor:
    """1 - beta ** t, without the cancellation that fp32 suffers for a beta near 1."""
    return -torch.expm1(t * torch.log1p(torch.full_like(t, beta - 1, dtype=torch.float32)))
