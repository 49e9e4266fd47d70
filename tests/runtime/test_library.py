"""What a researcher writes: own steps, own modules, and the mistakes on the way."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch

import ftrain as ft
from tests.support import library
from tests.support.outside import our_logits, random_transformers_model
from tests.support.parity import Case, train
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT


def assert_same_arrays(found, expected, atol=1e-5):
    assert found.keys() == expected.keys()
    for path in found:
        np.testing.assert_allclose(found[path], expected[path], atol=atol, rtol=1e-5, err_msg=path)


@pytest.mark.parametrize("mesh", [{}, {"dp": 2, "pp": 2}, {"tp": 2, "cp": 2}], ids=str)
def test_a_step_in_halves_is_the_step_and_shows_what_autograd_would(mesh):
    case = Case(
        mesh=mesh, options={"sharding": ft.Sharding(zero1=True), "microbatch": 2}, clip=0.1, trainable=("[bhn]*",)
    )
    (halves, whole), seen = on_ranks(case.ranks, library.step_in_halves_and_whole, case)[-1]
    assert_same_arrays(halves, whole)
    model, batch = case.model(), case.batch(0)
    params = ft.tree.map(torch.Tensor.requires_grad_, model.init(seed=1))
    torch.div(*model.apply(params, batch)).backward()
    grads = ft.tree.map(lambda x: x.grad, params | {"embed": None})
    expected = {
        "logits": our_logits(model, params, batch["tokens"]),
        "hidden": model.apply(params, batch, stop=2),
        "grads": grads,
    }
    assert_same_arrays(seen, library.arrays(ft.tree.map(torch.Tensor.detach, expected)))


@pytest.mark.parametrize(("name", "mesh"), [("llama3", {"fsdp": 2}), ("gpt2", {"dp": 2})], ids=str)
def test_a_transformers_model_trains_from_the_first_ranks_weights(name, mesh):
    module = random_transformers_model(name)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for number in range(2):
        torch.div(*library.next_token_loss(module, library.masked_batch(number))).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = {path: x.detach().numpy() for path, x in module.named_parameters()}
    assert_same_arrays(on_ranks(2, library.trained_transformers_model, name, mesh)[1], expected)


def test_a_donating_step_leaves_the_weights_that_it_started_from():
    case = Case(mesh={"fsdp": 2}, options={"donate": True})
    assert_same_arrays(
        on_ranks(2, library.source_after_training_its_copy, case)[0], library.arrays(case.model().init()), 0
    )


def test_a_module_in_bf16_keeps_its_targets_and_its_norms_whole():
    module = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 1, bias=False))
    torch.nn.init.zeros_(module[1].weight)
    model = ft.from_module(module, lambda module, batch: ((module(batch[0]) - batch[1]).abs().sum(), 1))
    init, step = ft.compile(model, ft.optim.adamw(1.0), precision="bf16", compile=False, device="cpu")
    state = step(init(), (torch.arange(4.0)[None], torch.tensor([[1234.5]])))
    assert state.metrics["loss"] == 1234.5 and state.params["0"]["weight"].tolist() == [1] * 4


def test_a_mistake_in_an_optimizer_is_told_in_its_terms():
    init, _ = ft.compile(Case().model(), ft.optim.Transform("mine", lambda _: {"count": 0}, print), compile=False)
    with pytest.raises(ft.UserError, match=r"opt\.count is 0.*tensor"):
        init()
    with pytest.raises(ft.UserError, match="no inner matrix"):
        ft.optim.muon(ft.Model.from_loss({"w": ft.Param(out=2, embed=2)}, print), 0.1)


def test_running_statistics_are_refused():
    with pytest.raises(ft.UserError, match=r"1 \(BatchNorm1d\).*eval"):
        ft.from_module(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)), print)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("vision_transformer", {"fsdp": 2, "tp": 2, "pp": 2}),
        ("distillation", {"fsdp": 2}),
        ("torch_module", {"fsdp": 2}),
    ],
)
def test_an_examples_sharded_run_equals_its_one_process_run(name, mesh):
    alone = library.example_losses(name, {}, 30)
    assert np.mean(alone[-5:]) < 0.9 * np.mean(alone[:2])
    assert on_ranks(ft.Mesh(**mesh).size, library.example_losses, name, mesh, 3)[0] == pytest.approx(
        alone[:3], abs=1e-4
    )


def test_the_example_optimizer_is_the_same_on_a_mesh():
    sharded, alone = on_ranks(2, train, library.LionCase(mesh={"fsdp": 2}))[0], train(library.LionCase())
    np.testing.assert_allclose(sharded[0], alone[0], atol=1e-5)
    assert_same_arrays(sharded[1], alone[1], atol=2.1e-5)
    lengths = [
        len((ROOT / "examples" / name).read_text().splitlines()) for name in ("lion.py", "vision_transformer.py")
    ]
    assert lengths[0] <= 20 and lengths[1] < 80


def test_the_shipped_mlp_fits_a_curve():
    x = torch.linspace(-1, 1, 64)[:, None]
    init, step = ft.compile(ft.models.mlp(1, width=16), ft.optim.adamw(0.01), compile=False, device="cpu")
    state = init()
    for _ in range(150):
        state = step(state, {"x": x.numpy(), "y": x**2})
    assert state.metrics["loss"] < 0.01


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w, x: ft.constrain(x, "batch embde"), "Did you mean 'embed'"),
        (lambda w, x: x @ w[:2], r"test_library\.py:\d+ \(`.*x @ w\[:2\].*failed: .*\[2, 3\]"),
        (lambda w, x: x * w.numpy().sum(), "cannot be compiled"),
        (lambda w, x: w if x.sum() > 0 else -w, r"test_library\.py:\d+.*Python branch"),
        (lambda w, x: x @ w * random.random(), "Python's or numpy's random"),
        (lambda w, x: x @ w * np.random.rand(), "Python's or numpy's random"),
        (lambda w, x: x @ w + torch.rand(3), "torch's random"),
        (lambda w, x: (x - x.mean(0)) @ w, "mixes the rows"),
        (lambda w, x: {"x": x}["y"], "no 'y' in the batch"),
    ],
    ids=range(9),
)
def test_a_mistake_in_a_model_is_told_in_its_terms(mistake, message):
    model = ft.Model.from_loss(
        {"w": ft.Param(out=3, embed=3)}, lambda p, x: (mistake(p["w"], x).square().sum(), len(x))
    )
    init, step = ft.compile(model, ft.optim.sgd(0.1), compile=False, microbatch=2, device="cpu")
    with pytest.raises(ft.UserError, match=message):
        step(init(), torch.ones(4, 3))


def test_a_dropped_model_frees_its_tensors_and_graphs():
    init, step = Case(options={"compile": "eager"}, settings={"layers": 1}).compile()
    state = step(init(), Case().batch(0))
    graph = step.passes.trace(Case().batch(0), train=True)[1].forward
    held = [weakref.ref(each) for each in (step, state.params["head"], graph, graph.module)]
    del init, step, state, graph
    gc.collect()
    assert [each() for each in held] == [None] * 4
