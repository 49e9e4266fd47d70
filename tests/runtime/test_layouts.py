"""Change the mesh, keep the run: every layout against plain autograd and torch.optim in one process."""

import math

import numpy as np
import pytest

import ftrain as ft
from tests.support import masks, on_each_rank
from tests.support.layouts import LAYOUTS, ZERO1, draw
from tests.support.parity import Case, assert_parity
from tests.support.ranks import on_ranks
from tests.support.user_models import UserCase


@pytest.mark.parametrize(("family", "optimizer"), [("llama", {}), ("gpt2", {"optimizer": "adamw", "clip": 0.1})])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_equals_one_process(layout, family, optimizer):
    mesh, options = LAYOUTS[layout]
    assert_parity(Case(family, mesh=mesh, options=options, **optimizer))


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(5, 200))])
def test_random_layout_equals_one_process(seed):
    assert_parity(draw(seed))


@pytest.mark.thorough
def test_sixteen_ranks_equal_one_process():
    mesh = {"fsdp": 2, "tp": 2, "cp": 2, "pp": 2}
    assert_parity(Case(mesh=mesh, settings={"tie": True, "dropout": 0.1}, optimizer="adamw", clip=0.1, documents=True))


@pytest.mark.parametrize(
    "sharding",
    [
        ft.Sharding(rules={"mlp": "", "vocab": ""}),
        ft.Sharding(rules={"embed": "tp"}),
        ft.Sharding(rules={"heads": "fsdp"}, tensors={"embed*": ["fsdp", ""], "*o_bias": ["tp"]}),
    ],
)
def test_a_users_rules_change_no_result(sharding):
    assert_parity(Case("gpt2", mesh={"fsdp": 2, "tp": 2}, options={"sharding": sharding}))


@pytest.mark.parametrize(
    "mask", [masks.three_and_a_hundred, masks.first_half_empty, masks.second_half_empty, masks.all_empty]
)
def test_unequal_and_empty_targets_weigh_rightly(mask):
    assert_parity(Case(mesh={"dp": 2}, options={"microbatch": 1}, rows=4, length=100, mask=mask))


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_a_pipeline_keeps_all_three_microbatches(schedule):
    assert_parity(Case(mesh={"pp": 2}, options={"microbatch": 2, "pipeline": ft.Pipeline(schedule)}, rows=6))


def test_interleaved_stages_clip_by_one_norm():
    options = {"microbatch": 1, "pipeline": ft.Pipeline("interleaved", 2)}
    assert_parity(Case(settings={"layers": 4}, mesh={"pp": 2}, options=options, rows=5, clip=0.01))


def test_a_tied_embedding_spans_stages_under_zero1():
    assert_parity(Case(settings={"tie": True}, mesh={"pp": 2, "dp": 2}, options=ZERO1, optimizer="adamw"))


@pytest.mark.parametrize("mask", [masks.before_the_cut, masks.after_the_cut])
def test_the_only_target_may_sit_on_a_cp_cut(mask):
    assert_parity(Case(mesh={"cp": 2}, mask=mask))


@pytest.mark.parametrize("remat", ["none", "selective", "full"])
def test_recomputation_draws_the_same_dropout_mask(remat):
    assert_parity(Case(settings={"dropout": 0.5}, options={"remat": remat}))


@pytest.mark.parametrize("trainable", [("head*",), ("embed", "blocks.1.mlp.*")])
def test_frozen_weights_stay_and_the_rest_train(trainable):
    assert_parity(Case(mesh={"pp": 2, "fsdp": 2}, trainable=trainable, optimizer="adamw"))


def test_a_users_own_model_gets_every_axis():
    assert_parity(UserCase(mesh={"cp": 2, "tp": 2, "pp": 2}, twist="feature mean"))


@pytest.mark.parametrize(
    ("twist", "mesh"), [("batch mean", {"tp": 2}), ("position cumsum", {"tp": 2}), ("in place", {"fsdp": 2})]
)
def test_crossing_an_axis_is_right_where_it_is_allowed(twist, mesh):
    assert_parity(UserCase(mesh=mesh, twist=twist))


@pytest.mark.parametrize(
    ("twist", "layout", "message"),
    [
        ("batch mean", {"mesh": {"dp": 2}}, "mixes the rows"),
        ("batch mean", {"options": {"microbatch": 4}}, "mixes the rows"),
        ("batch size", {"options": {"microbatch": 4}}, "mixes the rows"),
        ("position cumsum", {"mesh": {"cp": 2}}, "mixes the positions"),
        ("position arange", {"mesh": {"cp": 2}}, "mixes the positions"),
        ("branch", {}, "cannot be compiled"),
        ("torch dropout", {}, "random generator"),
    ],
)
def test_what_a_layout_would_change_is_refused(twist, layout, message):
    case = UserCase(twist=twist, **layout)
    for found in on_ranks(case.ranks, on_each_rank.refusal, on_each_rank.trained, case):
        assert message in found and "_mix" in found


def test_starting_weights_are_the_same_to_the_bit_on_every_mesh():
    case = Case(mesh={"fsdp": 2, "tp": 2, "pp": 2})
    expected = on_each_rank.starting_weights(Case())
    for weights in on_ranks(8, on_each_rank.starting_weights, case):
        assert weights and all(np.array_equal(x, expected[path]) for path, x in weights.items())


def test_replicas_stay_identical_under_sequence_parallelism():
    case = Case("gpt2", mesh={"dp": 2, "tp": 2}, optimizer="adamw", steps=10)
    first, *others = on_ranks(4, on_each_rank.local_norm_weights, case)
    assert first and all(other == first for other in others)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_an_uneven_vocabulary_adds_nothing_to_the_softmax(tp):
    case = Case(mesh={"tp": tp})
    assert on_ranks(tp, on_each_rank.loss_with_zero_head, case) == pytest.approx([math.log(101)] * tp, abs=1e-5)


@pytest.mark.thorough
def test_each_rank_holds_its_share_and_every_path():
    case = Case(mesh={"pp": 2, "dp": 2, "fsdp": 2}, options=ZERO1, optimizer="adamw", steps=1)
    ranks = on_ranks(8, on_each_rank.local_sizes, case)
    assert all(sizes.keys() == ranks[0].keys() for sizes in ranks)
    total = sum(param.numel for param in ft.tree.leaves(case.model().params))
    held = [
        sum(n for sizes in ranks for path, n in sizes.items() if path.startswith(part)) for part in ("params", "opt")
    ]
    assert held == [2 * total, 2 * total]
    assert ranks[0]["params.head"] == ranks[-1]["params.embed"] == 0


def test_batches_that_differ_between_ranks_are_refused():
    found = on_ranks(2, on_each_rank.refusal, on_each_rank.step_on_own_batch, Case(mesh={"dp": 2}))
    assert all("ft.place" in message for message in found)


def test_a_placed_batch_equals_the_global_one():
    case = Case(mesh={"dp": 2, "fsdp": 2, "tp": 2}, settings={"dropout": 0.2})
    assert all(plain == placed for plain, placed in on_ranks(8, on_each_rank.losses_plain_and_placed, case))


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2}, {"dp": 2, "fsdp": 2}])
def test_a_step_that_is_not_finite_is_skipped_on_all_ranks_and_counted(mesh):
    found = on_ranks(ft.Mesh(**mesh).size, on_each_rank.skip_a_poisoned_step, mesh)
    assert all(each == (True, 2, [[1, 1], [1, 0]]) for each in found)
