"""Any torch operator works under tp."""

import numpy as np
import pytest

import ftrain as ft
from tests.support import operators
from tests.support.parity import Case, assert_parity
from tests.support.ranks import on_ranks


def assert_as_in_one_process(ranks, names, sizes):
    expected = operators.by_autograd(names, sizes)
    for sequence_parallel in (True, False):
        for found, is_whole in on_ranks(ranks, operators.under_tp, names, sizes, sequence_parallel):
            for path, values in expected.items():
                np.testing.assert_allclose(found[path], values, rtol=1e-3, atol=2e-5, err_msg=f"{names} {path}")
            assert not is_whole or {*names} & {*operators.CHANGING, "fft"}


@pytest.mark.parametrize(
    "seed", [seed if seed < 15 else pytest.param(seed, marks=pytest.mark.thorough) for seed in range(90)]
)
def test_a_random_piece_equals_one_process(seed):
    assert_as_in_one_process(2 + seed // 15 % 2, *operators.draw(seed))


@pytest.mark.thorough
@pytest.mark.parametrize("name", operators.OPERATORS)
def test_each_operator_equals_one_process(name):
    for sizes in ({"mlp": 6, "heads": 4, "seq": 6}, {"mlp": 11, "heads": 3, "seq": 5}):
        assert_as_in_one_process(2, [name], sizes)


def test_a_replicated_input_of_split_and_whole_weights_gets_each_gradient_once():
    options = {"sharding": ft.Sharding(sequence_parallel=False)}
    settings = {"layers": 1, "experts": 2, "shared_experts": 1}
    assert_parity(Case(settings=settings, mesh={"tp": 2}, options=options, lora={"targets": ["all"]}, steps=2))
