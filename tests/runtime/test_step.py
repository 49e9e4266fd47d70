import gc

import numpy as np
import pytest
import torch

import ftrain as ft
from ftrain.runtime import forward_backward
from tests.support.parity import Case


def test_a_step_is_pure():
    case = Case(settings={"dropout": 0.1}, optimizer="adamw")
    init, step = case.compile()
    state = step(init(), case.batch(0))
    before = [x.clone() for x in ft.tree.leaves([state.params, state.opt])]
    first, second = step(state, case.batch(1)), step(state, case.batch(1))
    torch.testing.assert_close(ft.tree.leaves([state.params, state.opt]), before, rtol=0, atol=0)
    torch.testing.assert_close(ft.tree.flatten(first), ft.tree.flatten(second), rtol=0, atol=0)
    assert (state.step, first.step) == (1, 2)


def test_a_donated_state_gives_its_memory_and_says_so():
    init, step = Case(options={"donate": True}).compile()
    old = init()
    address = old.params["head"].data_ptr()
    assert step(old, Case().batch(0)).params["head"].data_ptr() == address
    for touch in (lambda: old.params, lambda: step(old, Case().batch(0)), lambda: ft.tree.leaves(old)):
        with pytest.raises(ft.UserError, match="donated"):
            touch()


def test_a_step_leaves_no_tensor_for_the_garbage_collector():
    init, step = Case(optimizer="adamw", options={"microbatch": 4}).compile()
    state = step(init(), Case().batch(0))
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(state, Case().batch(1))
        gc.collect()
        assert not any(isinstance(held, torch.Tensor) for held in gc.get_referents(*gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_tied_row_moves_even_if_its_token_is_never_an_input():
    init, step = Case(settings={"tie": True}).compile()
    state = init()
    after = step(state, {"tokens": torch.zeros(2, 4, dtype=torch.int64), "targets": torch.full((2, 4), 7)})
    assert "head" not in after.params and not torch.equal(after.params["embed"][7], state.params["embed"][7])


@pytest.mark.parametrize(
    ("name", "id"), [("tokens", -1), ("tokens", 101), ("tokens", -100), ("targets", -1), ("targets", 101)]
)
def test_an_id_out_of_range_is_refused_and_costs_no_state(name, id):
    init, step = Case(options={"donate": True}).compile()
    state, batch = step(init(), Case().batch(0)), Case().batch(1)
    batch[name][1, 2] = id
    with pytest.raises(ft.UserError, match=f"{name} holds the id {id}"):
        step(state, batch)
    assert step(state, Case().batch(1)).step == 2


def test_ids_past_sixteen_bits_reach_their_own_rows():
    init, step = Case(settings={"vocab": 128256, "width": 8, "layers": 1}).compile()
    state, ids = init(), np.array([[65536, 128255]], np.uint32)
    after = step(state, {"tokens": ids, "targets": ids})
    assert (after.params["embed"] != state.params["embed"]).any(1).nonzero().flatten().tolist() == [
        65536,
        128255,
    ]


def test_evaluation_drops_nothing():
    init, step = Case(settings={"dropout": 0.5}, options={"microbatch": 2}).compile()
    state, batch = init(), Case().batch(0)
    sums, (total, count) = step.evaluate(state, batch), Case().model().apply(state.params, batch)
    assert (float(sums["loss"]), int(sums["count"])) == (pytest.approx(float(total)), int(count))


def test_a_plain_loss_trains_and_reports_its_further_sums():
    def loss(p, batch):
        error = batch["x"] @ p["w"] - batch["y"]
        return error.square().sum(), len(error), {"size": error.abs().sum()}

    model = ft.Model.from_loss({"w": ft.Param(0.0, embed=2)}, loss)
    init, step = ft.compile(model, ft.optim.sgd(0.5), microbatch=1, compile=False, device="cpu")
    state = step(init(), {"x": torch.eye(2), "y": torch.tensor([2.0, -4.0])})
    assert [float(state.metrics[name]) for name in ("loss", "size")] == [10, 3]
    assert state.params["w"].tolist() == [1, -2]


def test_a_loss_that_returns_a_mean_is_refused():
    model = ft.Model.from_loss({"w": ft.Param(embed=2)}, lambda p, batch: (batch @ p["w"]).mean())
    init, step = ft.compile(model, ft.optim.sgd(0.5), compile=False)
    with pytest.raises(ft.UserError, match="sum of its losses and their count"):
        step(init(), torch.ones(3, 2))


def test_a_mesh_without_its_ranks_is_refused():
    with pytest.raises(ft.UserError, match="torchrun --nproc-per-node 2"):
        Case(mesh={"fsdp": 2}).compile()


def test_only_the_latest_shapes_of_batch_are_kept_and_many_are_remarked_on(monkeypatch, caplog):
    monkeypatch.setattr(forward_backward, "_MANY_SHAPES", 2)
    monkeypatch.setattr(forward_backward, "_MOST_SHAPES", 3)
    init, step = Case(settings={"layers": 1}).compile()
    state, losses, graphs = init(), [], []
    for length in (2, 3, 4, 5, 6, 7, 2):
        losses.append(step(state, Case(length=length).batch(0)).metrics["loss"])
        gc.collect()
        graphs.append(len(step.graphs._by_graph))
    assert graphs[1] < graphs[2] == graphs[-1] and losses[0] == losses[-1]
    assert caplog.text.count("shapes of batch") == 1
