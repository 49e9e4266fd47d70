"""Models and optimizers as a user would write them, some with mistakes."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import ftrain as ft
from tests.support.parity import Case, whole_tensors

TWISTS = {
    "none": lambda x: x,
    "in place": lambda x: x.clone().mul_(2).add_(1),
    "feature mean": lambda x: x - x.mean(-1, keepdim=True),
    "batch mean": lambda x: x - x.mean(0),
    "batch size": lambda x: x / len(x),
    "position cumsum": lambda x: x.cumsum(1) / 4,
    "position arange": lambda x: x + torch.arange(x.shape[1])[:, None] / 8,
    "branch": lambda x: x if x.sum() > 0 else -x,
    "torch dropout": lambda x: F.dropout(x, 0.5),
}


def _embed(p, x, batch, key):
    x = ft.constrain(F.embedding(batch["tokens"], p), "batch seq embed")
    return {"x": x, "gate": torch.sigmoid(x), "odd": batch["tokens"] % 2}


def _mix(twist, p, carried, batch, key):
    hidden = torch.tanh(ft.nn.linear(twist(carried["x"]), p["up"]))
    y = ft.constrain(ft.nn.linear(hidden, p["down"]), "batch seq embed")
    return carried | {"x": carried["x"] + y * carried["gate"] + carried["odd"][..., None]}


def _loss(p, carried, batch, key):
    return ft.nn.cross_entropy(carried["x"], p, batch["targets"])


@dataclass(frozen=True)
class UserCase(Case):
    twist: str = "none"

    def model(self):
        wide = ft.normal(0.2)
        layer = {"up": ft.Param(wide, mlp=10, embed=8), "down": ft.Param(wide, embed=8, mlp=10)}
        params = {
            "table": ft.Param(wide, word=101, embed=8),
            "layers": [layer, layer],
            "out": ft.Param(vocab=101, embed=8),
        }
        mix = partial(_mix, TWISTS[self.twist])
        pieces = [
            ft.Piece(_embed, "table"),
            ft.Piece(mix, "layers.0"),
            ft.Piece(mix, "layers.1"),
            ft.Piece(_loss, "out"),
        ]
        return ft.Model(params, pieces, config=super().model().config)


@dataclass(frozen=True)
class LayerwiseCase(Case):
    """An optimizer with a norm for each tensor, a state of scalars, and two tree-wide sums in a row."""

    def transform(self):
        def update(grads, state, params):
            norms = ft.tree.map(lambda g, old: 0.5 * old + g.square().sum().sqrt(), grads, state)
            unit = ft.tree.map(lambda g, norm: g / (norm + 1e-3), grads, norms)
            mean = ft.optim.tree_sum(unit) / sum(g.numel() for g in ft.tree.leaves(grads))
            centred = ft.tree.map(lambda u: u - mean, unit)
            size = ft.optim.global_norm(centred)
            return ft.tree.map(lambda u: -u / size, centred), norms

        return ft.optim.Transform("layerwise", lambda params: ft.tree.map(lambda p: torch.zeros(()), params), update)

    def by_hand(self):
        model, optimizer = self.model(), self.transform()
        params = model.init(seed=1)
        state = optimizer.init(params)
        for number in range(self.steps):
            leaves = [x.requires_grad_() for x in ft.tree.leaves(params)]
            total, count = model.apply(params, self.batch(number))
            updates, state = optimizer.update(
                ft.tree.refill(params, torch.autograd.grad(total / count, leaves)), state, params
            )
            params = ft.tree.map(lambda p, u: (p + u).detach(), params, updates)
        return whole_tensors(params)


def _projections(twist, p, x, batch, key):
    x = ft.nn.embedding(batch["tokens"], p["embed"]) * 30
    first = ft.nn.linear(x, p["first"])
    if twist == "input changed":
        first = ft.nn.linear(x := x + 0, p["first"].detach()) + first
        x.mul_(2)
    second, third = (ft.nn.linear(x, p[name]) for name in ("second", "third"))
    if twist == "in place":
        second.mul_(3)
    elif twist == "view":
        second = second.view(-1).view(second.shape)
    elif twist == "weight used twice":
        second = second + p["second"].sum(1)
    return ft.nn.cross_entropy(first.tanh() * second + third, p["embed"], batch["targets"])


@dataclass(frozen=True)
class StackedCase(Case):
    """Three projections of one input."""

    twist: str = ""

    def model(self):
        params = {name: ft.Param(mlp=16, embed=16) for name in ("first", "second", "third")}
        piece = ft.Piece(partial(_projections, self.twist))
        return ft.Model(params | {"embed": ft.Param(vocab=101, embed=16)}, [piece], super().model().config)
