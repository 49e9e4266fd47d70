"""LoRA, classifiers and packed rows on meshes."""

import pytest
import torch

import ftrain as ft
from tests.support import on_each_rank
from tests.support.parity import Case, assert_parity
from tests.support.ranks import on_ranks

EVERYWHERE = {"rank": 3, "targets": ["all"], "dropout": 0.3}


@pytest.mark.parametrize(
    "case",
    [
        Case(lora=EVERYWHERE, mesh={"tp": 2, "cp": 2}, options={"remat": "full"}, documents=True),
        Case("gpt2", {"tie": False}, {"fsdp": 2, "tp": 2}, lora={"rank": 1, "targets": ["q+k+v", "down", "head"]}),
        Case("bert", {"dropout": 0.2}, {"tp": 2, "cp": 2}, documents=True),
        Case("bert", {"roberta": True}, {"fsdp": 2, "pp": 2}, lora={"rank": 2}, documents=True),
        Case(settings={"classes": ("a", "b"), "tie": True}, mesh={"tp": 2}),
    ],
    ids=["LoRA", "fused LoRA and head", "BERT", "RoBERTa with LoRA", "decoder with classes"],
)
def test_a_mesh_equals_one_process(case):
    assert_parity(case)


@pytest.mark.parametrize(("family", "mesh"), [("llama", {"cp": 2}), ("gpt2", {"cp": 2, "pp": 2}), ("bert", {})])
def test_editing_a_packed_example_leaves_its_neighbours_losses_alone(family, mesh):
    case = Case(family, mesh=mesh)
    before, after = on_ranks(case.ranks, on_each_rank.loss_before_and_after_editing_a_neighbour, case)[0]
    assert before == pytest.approx(after, abs=1e-6)


def test_long_packed_rows_equal_plain_attention():
    assert_parity(Case(length=200, rows=2, documents=True, steps=1))
    assert_parity(Case("bert", length=200, rows=2, documents=True, steps=1))


def test_frozen_weights_have_no_optimizer_state_and_stay_as_they_were():
    case = Case(lora={"rank": 2}, optimizer="adamw")
    state, start = on_each_rank.trained(case), case.model().init(seed=1)
    assert all(".lora." in path for path, x in ft.tree.flatten(state.opt).items() if x.ndim)
    moved = ft.tree.flatten(ft.tree.map(lambda a, b: not torch.equal(a, b), state.params, start))
    assert all(has_moved == path.startswith("lora.") for path, has_moved in moved.items())


def test_lora_reaches_a_model_that_multiplies_in_its_own_way():
    plain = ft.Model.from_loss({"w": ft.Param(out=4, embed=6)}, lambda p, b: ((b["x"] @ p["w"].T).square().sum(), 1))
    model, batch = ft.models.lora(plain, rank=2, alpha=6, targets=["w"]), {"x": torch.ones(3, 6)}
    params = model.init()
    a, b = params["lora"]["w"]["a"], params["lora"]["w"]["b"].fill_(1)
    torch.testing.assert_close(model.apply(params, batch)[0], plain.apply({"w": params["w"] + 3 * b @ a}, batch)[0])
    with pytest.raises(ft.UserError, match="dropout"):
        ft.models.lora(plain, dropout=0.5, targets=["w"]).apply(model.init(), batch)
