"""Twenty updates on given gradients, beside torch.optim and the formulas in float64."""

import numpy as np
import pytest
import torch

import ftrain as ft
from tests.support.library import SMALL, noise, weights_after_twenty_updates
from tests.support.ranks import on_ranks


def by_torch(make, weight, gradients):
    optimizer = make([weight])
    for weight.grad in gradients:
        optimizer.step()
    return weight


def agd(path, weight, gradients, lr=0.01, b1=0.9, b2=0.999, delta=0.05):
    m = b = 0
    for t, g in enumerate(gradients, 1):
        old, m = m, b1 * m + (1 - b1) * g
        b = b2 * b + (1 - b2) * (m / (1 - b1**t) - (old / (1 - b1 ** (t - 1)) if t > 1 else 0)) ** 2
        u = m / b.sqrt().clamp(min=delta * (1 - b2**t) ** 0.5)
        weight = weight * (1 - lr * 0.3) - lr * u * (1 - b2**t) ** 0.5 / (1 - b1**t)
    return weight


def as_matrix(path, x):
    return x.flatten(1) if path.endswith(".o") else x.flatten(0, -2)


def muon(path, weight, gradients, m=0):
    if not path.startswith("blocks") or weight.ndim == 1:
        return weight - 0.01 * sum(gradients)
    for g in gradients:
        m = 0.95 * m + 0.05 * g
        x = as_matrix(path, 0.05 * g + 0.95 * m)
        x = x / x.norm()
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        weight = weight * (1 - 0.01 * 0.1) - 0.01 * max(1, x.shape[0] / x.shape[1]) ** 0.5 * x.view(weight.shape)
    return weight


def average_of_groups(path, weight, gradients):
    average = weight
    for g in gradients:
        weight = weight - (0.1 if path.startswith("blocks.0") else 0.01) * g
        average = 0.9 * average + 0.1 * weight
    return average


TRUTH = {
    "adamw": lambda path, *rest: by_torch(lambda w: torch.optim.AdamW(w, 0.01, (0.8, 0.99), 1e-6, 0.3), *rest),
    "sgd": lambda path, *rest: by_torch(lambda w: torch.optim.SGD(w, 0.01, momentum=0.9), *rest),
    "agd": agd,
    "muon": muon,
    "groups": average_of_groups,
}
START, GRADIENTS = ft.tree.flatten(SMALL.model().init()), [ft.tree.flatten(noise(step)) for step in range(20)]


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        *((name, mesh) for name in TRUTH for mesh in ({}, {"fsdp": 2, "tp": 2})),
        ("muon", {"dp": 2, "pp": 2}),
        ("groups", {"dp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_twenty_updates_follow_the_truth(name, mesh):
    for path, found in on_ranks(ft.Mesh(**mesh).size, weights_after_twenty_updates, name, mesh)[-1].items():
        expected = TRUTH[name](path, START[path].double(), [each[path].double() for each in GRADIENTS])
        np.testing.assert_allclose(found, expected, atol=5e-6, rtol=0, err_msg=path)


def test_muons_updates_stay_within_a_twentieth_of_torchs_in_bf16():
    found = weights_after_twenty_updates("muon", {})
    for path in ("blocks.0.attn.k", "blocks.0.attn.o", "blocks.0.mlp.up"):
        start = as_matrix(path, START[path])
        theirs = by_torch(
            lambda w: torch.optim.Muon(w, 0.01), start.clone(), [as_matrix(path, each[path]) for each in GRADIENTS]
        )
        assert (as_matrix(path, torch.tensor(found[path])) - theirs).norm() < 0.05 * (theirs - start).norm()
