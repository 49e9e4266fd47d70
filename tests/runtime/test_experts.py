"""Experts on any layout, against one process with plain autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ftrain as ft
from tests.runtime.test_gpu_route import on_gpu_route
from tests.support import experts, on_each_rank
from tests.support.accounts import predicted_and_measured
from tests.support.layouts import draw_with_experts
from tests.support.pairs import PairsCase
from tests.support.parity import Case, assert_close_updates, assert_parity
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, lines, run, write_spec

THOROUGH = pytest.mark.thorough
SETTINGS = {"experts": 4, "expert_ffn": 16, "shared_experts": 1, "bias_rate": 0.01, "balance": 0.1}
EP2 = {"fsdp": 2, "ep": 2}


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=THOROUGH) for n in range(1, 100))])
def test_a_random_layout_with_experts_equals_one_process_and_routes_alike(seed):
    case = on_gpu_route(draw_with_experts(seed, *[(4,)] * (not seed)), "fp32")
    results = on_ranks(case.ranks, experts.train_and_route, case)
    assert_parity(case, results=[trained for trained, _ in results])
    for _, loads in results:
        assert loads and loads == pytest.approx(experts.reference_loads(case), abs=1e-4)


@pytest.mark.parametrize(
    ("mesh", "precision", "lora"),
    [
        ({}, "bf16", None),
        (EP2, "bf16", {"targets": ["all"]}),
        *(pytest.param(EP2, each, None, marks=THOROUGH) for each in ("bf16", "bf16-pure", "fp16", "fp8")),
    ],
    ids=str,
)
def test_grouped_products_in_a_narrow_format_follow_one_process(mesh, precision, lora):
    # Each token takes every expert, since rounding may change a choice.
    case = Case(settings=SETTINGS | {"experts_per_token": 4, "bias_rate": None}, mesh=mesh, lora=lora, steps=2)
    assert_close_updates(on_gpu_route(case, precision))


@THOROUGH
@pytest.mark.parametrize("mesh", [{}, EP2, EP2 | {"tp": 2}], ids=str)
def test_compiled_experts_equal_one_process(mesh):
    assert_parity(Case("deepseek", SETTINGS, mesh, {"compile": True, "microbatch": 2}))


@pytest.mark.parametrize("use", ["one rank's", "every one"])
def test_experts_with_all_tokens_or_none_and_experts_outside_the_primitive(use):
    assert_parity(experts.OwnCase(mesh=EP2, settings={"use": use}))


def test_pairs_and_samples_with_experts_are_those_of_one_process():
    assert_parity(PairsCase("deepseek", SETTINGS, EP2, steps=2))
    ids, log_probs, scored = on_each_rank.sampled(case := Case("deepseek", SETTINGS))
    assert log_probs == pytest.approx(scored, abs=1e-4)
    for found in on_ranks(2, on_each_rank.sampled, replace(case, mesh=EP2)):
        assert found[0] == ids and found[1] == pytest.approx(log_probs, abs=1e-4)


def test_a_run_with_muon_moves_through_ep_and_back(tmp_path, thorough):
    spec, keys = write_spec(tmp_path), ["model.experts=4", "model.bias_rate=0.01", "optimizer.name=muon"]
    straight = run(spec, "straight", *keys)
    meshes = ("fsdp=4,ep=4", "tp=2,pp=2", "fsdp=4,ep=2", "fsdp=1") if thorough else ("fsdp=4,ep=2", "fsdp=1")
    for mesh, stop in zip(meshes, (1, 3, 5, 6)[-len(meshes) :], strict=True):
        out = run(spec, "run", *keys, f"mesh={{{mesh}}}", f"train.stop_at={stop}")
    assert_same_run(out, straight, tolerance=2e-4)
    assert 0 <= (line := lines(out)[0])["expert_load_min"] < 1 < line["expert_load_max"] and line["balance_loss"] > 0


def test_the_listed_collectives_of_experts_are_a_real_steps(tmp_path):
    # With three of four experts, each token visits both ranks, so the sizes are known ahead.
    layout = "mesh.fsdp=2 mesh.ep=2 model.experts=4 model.experts_per_token=3 model.layers=1 train.remat=full"
    (listed, _), (issued, _) = predicted_and_measured(tmp_path, layout)
    assert listed == issued and any(op == "all_to_all" for op, _ in listed[0])


def test_the_balance_loss_is_each_rows_own_and_leaves_out_padding():
    random = torch.Generator().manual_seed(0)
    routing = ft.nn.route(torch.randn(3, 9, 5, generator=random), torch.randn(6, 5, generator=random), 2)
    lengths, weights, expected = [9, 4, 0], [2, 3, 0], 0
    for choices, shares, length, weight in zip(routing.choices[:2], routing.shares, lengths, weights, strict=False):
        shares_of_tokens = np.bincount(choices[:length].flatten(), minlength=6) * 6 / (2 * length)
        expected += weight * shares_of_tokens @ shares[:length].mean(0).numpy()
    found = ft.nn.balance(routing, *(torch.arange(9) < torch.tensor(each)[:, None] for each in (weights, lengths)))
    assert [found.loss, found.load.mean(), found.tokens.sum()] == pytest.approx([expected, 5, 26], rel=1e-5)


def test_muon_orthogonalizes_each_expert_by_itself():
    model = ft.models.llama(layers=1, width=16, experts=3, expert_ffn=8)
    optimizer, params = ft.optim.muon(model, 1.0, weight_decay=0, scale="original"), model.init()
    grads = model.init(seed=1)
    grads["blocks"][0]["mlp"]["experts"]["up"][0] *= 1000
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    values = torch.linalg.svdvals(updates["blocks"][0]["mlp"]["experts"]["up"])
    assert 0.6 < values.min() < values.max() < 1.3


@pytest.mark.parametrize(
    ("settings", "mesh", "message"),
    [
        ({"experts": 6}, {"fsdp": 4, "ep": 4}, "6 experts. Sizes of ep that work with this fsdp: 1, 2"),
        ({"experts": 6}, {"ep": 2}, "fsdp = 1"),
        ({"experts": 2, "experts_per_token": 3}, {}, "Give 1 to 2"),
        ({"expert_ffn": 8}, {}, "Set `experts` too"),
    ],
)
def test_experts_that_do_not_fit_are_refused(settings, mesh, message):
    with pytest.raises(ft.UserError, match=message):
        ft.compile(ft.models.llama(**settings), mesh=ft.Mesh(**mesh))
