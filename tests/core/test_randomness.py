import itertools
import random

import pytest
import torch

import ftrain as ft
from ftrain.core.box import Box
from ftrain.core.model import step_seed


def test_keys_follow_the_published_splitmix64_sequence():
    # The first outputs of SplitMix64 from the state 0.
    found = ft.keys.fold(torch.tensor(0), torch.arange(1, 4)).tolist()
    assert [x % 2**64 for x in found] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_starting_weights_have_the_right_deviation_and_never_repeat():
    params = ft.tree.flatten(ft.models.gpt2(layers=2, width=128, heads=4, vocab=300, context=64).init())
    matrices = {path: x for path, x in params.items() if "bias" not in path and "norm" not in path}
    for path, x in matrices.items():
        assert x.std() == pytest.approx(0.01 if path.endswith((".o", ".down")) else 0.02, rel=0.04)
        assert x.mean().abs() < 1e-3
    quarters = [part.flatten()[:2000] for x in matrices.values() for part in x.chunk(4)]
    for a, b in itertools.combinations(quarters, 2):
        assert torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 0.12


@pytest.mark.parametrize("seed", range(10))
def test_any_box_of_a_parameter_starts_as_that_part_of_the_whole(seed):
    r = random.Random(seed)
    param = ft.Param(a=r.randint(1, 300), b=r.randint(1, 9), c=r.randint(1, 99))
    whole, box = ft.Model({"w": param}, []).init(seed)["w"], Box.whole(param.shape)
    for dim in range(3):
        parts = r.randint(1, 4)
        box = box.chunk(dim, parts, r.randrange(parts))
    part = torch.empty(box.sizes)
    param.fill(part, box, seed, "w")
    assert torch.equal(part, whole[box.slices])


def test_dropout_keeps_the_mean_and_differs_by_row_name_and_step():
    model, x = ft.models.llama(), torch.ones(2, 100, 200)
    masks = [
        row
        for step, name in ((0, "a"), (0, "b"), (1, "a"))
        for row in ft.nn.dropout(x, 0.25, model.row_keys(torch.tensor(step_seed(0, step)), torch.arange(2))[1], name)
    ]
    for mask in masks:
        assert (mask == 0).float().mean() == pytest.approx(0.25, abs=0.015)
        assert mask.mean() == pytest.approx(1, abs=0.02)
    for a, b in itertools.combinations(masks, 2):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(1 / 16, abs=0.01)
