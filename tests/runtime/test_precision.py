import pytest
import torch

import ftrain as ft
from tests.support.parity import UPDATE_ERRORS, Case, assert_close_updates, reference, whole_tensors


@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=pytest.mark.thorough), "fp16", "fp8"])
def test_mixed_precision_follows_fp32_on_a_mesh(precision):
    case = Case(
        mesh={"fsdp": 2, "cp": 2, "tp": 2} if precision == "bf16" else {"tp": 2},
        options={"precision": precision, "microbatch": 2},
    )
    assert_close_updates(case)


@pytest.mark.parametrize("precision", UPDATE_ERRORS)
def test_a_run_that_updates_nothing_fails_the_comparison(precision):
    case = Case(options={"precision": precision})
    with pytest.raises(AssertionError, match="of its change"):
        assert_close_updates(case, results=[(reference(case)[0], whole_tensors(case.model().init(seed=1)))])


def descend(precision, steps, gradient):
    model = ft.Model.from_loss(
        {"norm": ft.Param(1.0, embed=4096)}, lambda p, x: ((p["norm"].float() * x).sum(), len(x))
    )
    init, step = ft.compile(model, ft.optim.sgd(1e-4), precision=precision, compile=False, donate=True, device="cpu")
    state = init()
    for _ in range(steps):
        state = step(state, torch.full((1, 4096), gradient))
    return state


@pytest.mark.parametrize("precision", ["bf16", "bf16-pure"])
def test_updates_far_below_bf16s_last_place_still_move_a_norm_weight(precision):
    weight = descend(precision, 100, 1.0).params["norm"]
    assert weight.dtype == (torch.bfloat16 if precision == "bf16-pure" else torch.float32)
    assert 1 - weight.float().mean() == pytest.approx(0.01, rel=0.05)


def test_fp16_halves_its_scale_until_the_gradient_fits():
    state = descend("fp16", 4, 10000.0)
    assert [float(state.metrics[name]) for name in ("skipped", "loss_scale", "skipped_in_a_row")] == [2, 4, 0]
    assert float(state.params["norm"][0]) == pytest.approx(-1, abs=1e-3)


def test_fp16_doubles_its_scale_after_a_long_calm():
    assert float(descend("fp16", 200, 1.0).metrics["loss_scale"]) == 32


def test_rotary_error_in_bf16_does_not_grow_with_position():
    torch.manual_seed(0)
    x, positions = torch.randn(1, 4096, 1, 64).bfloat16(), torch.arange(4096)
    error = (ft.nn.rotary(x, positions).float() - ft.nn.rotary(x.float(), positions)).abs().mean((0, 2, 3))
    assert error[256:].mean() < 1.2 * error[:256].mean()
