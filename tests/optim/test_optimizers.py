import numpy as np
import pytest
import torch
from transformers import optimization

import ftrain as ft
from tests.support.parity import Case, train
from tests.support.ranks import on_ranks
from tests.support.user_models import LayerwiseCase


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            ft.optim.adamw(0.01, (0.8, 0.999), 1e-6, 0.3),
            lambda w: torch.optim.AdamW(w, 0.01, (0.8, 0.999), 1e-6, 0.3),
        ),
        (ft.optim.sgd(0.1, momentum=0.9), lambda w: torch.optim.SGD(w, 0.1, momentum=0.9)),
        (ft.optim.sgd(0.1, weight_decay=0.2), lambda w: torch.optim.SGD(w, 0.1, weight_decay=0.2)),
    ],
)
def test_twenty_steps_match_torch_optim(ours, theirs):
    torch.manual_seed(0)
    params = {"w": torch.randn(5, 7)}
    weight, state = params["w"].clone(), ours.init(params)
    optimizer = theirs([weight])
    for _ in range(20):
        weight.grad = torch.randn(5, 7)
        updates, state = ours.update({"w": weight.grad}, state, params)
        params = ft.tree.map(torch.add, params, updates)
        optimizer.step()
    torch.testing.assert_close(params["w"], weight)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("constant", {}),
        ("linear", {"num_training_steps": 50}),
        ("cosine", {"num_training_steps": 50}),
        ("wsd", {"num_training_steps": 50, "num_decay_steps": 10, "decay_type": "linear"}),
    ],
)
def test_schedules_match_transformers_but_waste_no_step_at_rate_zero(name, settings):
    make = optimization.get_wsd_schedule if name == "wsd" else getattr(optimization, f"get_{name}_schedule_with_warmup")
    theirs = make(torch.optim.SGD([torch.zeros(1)]), num_warmup_steps=5, **settings).lr_lambdas[0]
    ours = getattr(ft.optim, name)(2.0, *([50] if settings else []), warmup=5)
    np.testing.assert_allclose(ours(torch.arange(50)), [2 * theirs(n + (n < 5)) for n in range(50)], atol=1e-6)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_decay_touches_just_the_matrices_and_embeddings(family):
    case = Case(family)
    params = ft.tree.map(lambda x: x + 1, case.model().init())

    def after(decay):
        init, step = ft.compile(case.model(), ft.optim.adamw(0.1, weight_decay=decay), compile=False)
        return ft.tree.flatten(step(init(params=params), case.batch(0)).params)

    plain, decayed = after(0.0), after(0.5)
    changed = {path.split(".")[-1] for path in plain if not torch.equal(plain[path], decayed[path])}
    assert changed == {"embed", "q", "k", "v", "o", "up", "down"} | (
        {"gate", "head"} if family == "llama" else {"positions"}
    )


@pytest.mark.parametrize(
    "mesh", [{"fsdp": 2, "pp": 2}, pytest.param({"fsdp": 2, "tp": 2, "pp": 2}, marks=pytest.mark.thorough)]
)
def test_a_users_transform_sees_whole_tensors_on_any_mesh(mesh):
    case = LayerwiseCase(mesh=mesh, settings={"tie": True})
    expected = case.by_hand()
    for _, weights in on_ranks(ft.Mesh(**mesh).size, train, case):
        for path, weight in weights.items():
            np.testing.assert_allclose(weight, expected[path], atol=1e-4)


def test_a_sum_over_the_tree_without_the_primitive_is_refused():
    def update(grads, state, params):
        total = sum(g.sum() for g in ft.tree.leaves(grads))
        return ft.tree.map(lambda g: g / total, grads), state

    init, step = ft.compile(Case().model(), ft.optim.Transform("mine", lambda _: {}, update), compile=False)
    with pytest.raises(ft.UserError, match="tree_sum"):
        step(init(), Case().batch(0))
