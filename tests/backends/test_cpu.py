import random
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from ftrain.backends.collectives import Group
from ftrain.backends.cpu.attention import attend_in_blocks
from ftrain.backends.cpu.head import TILED
from ftrain.backends.cpu.host import fastest_products
from ftrain.backends.cpu.loops import FASTER_LOOPS
from ftrain.primitives.masks import AttentionOptions, attend
from tests.support.kernels import attention_by_definition, with_gradients
from tests.support.pairs import PairsCase

ALONE = Group("", 1)


@pytest.mark.parametrize("seed", range(12))
def test_the_tiled_head_equals_cross_entropy_in_float64(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    rows, vocab, spread = r.randint(1, 70), r.randint(2, 300), r.choice([0.1, 1, 30])
    x, head = (spread * torch.randn(rows, 8)).requires_grad_(), torch.randn(vocab, 8, requires_grad=True)
    valid = torch.rand(rows) < 0.7
    targets, dy = torch.where(valid, torch.randint(vocab, (rows,)), -100), torch.rand(rows) * valid
    sizes = r.randint(1, 40), r.randint(1, 99)
    found = with_gradients(
        lambda *xs: -TILED.score(*xs, targets, valid, None, None, *sizes, ALONE).log_probs, (x, head), dy
    )
    expected = with_gradients(
        lambda x, w: F.cross_entropy(x.double() @ w.double().T, targets, reduction="none"), (x, head), dy
    )
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs.float(), rtol=0, atol=1e-4 * max(1, float(theirs.detach().abs().max())))


@pytest.mark.parametrize(("offset", "outlier"), [(0, 0), (-100, 0), (100, 0), (0, 200), (25, 25), (-25, 0)])
def test_the_tiled_head_holds_logits_of_any_range(offset, outlier):
    torch.manual_seed(0)
    x, head, targets = torch.randn(9, 8), torch.randn(50, 8) / 4, torch.randint(49, (9,))
    x[:, 0], head[:, 0], head[49, 0] = 1, offset, offset + outlier
    inputs = x.requires_grad_(), head.requires_grad_()
    found = with_gradients(
        lambda *xs: -TILED.score(*xs, targets, targets >= 0, None, None, 4, 7, ALONE).log_probs, inputs, torch.ones(9)
    )
    expected = with_gradients(
        lambda x, w: F.cross_entropy(x.double() @ w.double().T, targets, reduction="none"), inputs, torch.ones(9)
    )
    torch.testing.assert_close(found[::2], [each.float() for each in expected[::2]], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found[1][:, 1:], expected[1][:, 1:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        partial(F.gelu, approximate="tanh"),
        F.gelu,
        lambda x: x.sum((0, 1)),
        lambda x: x.sum(0, True),
        lambda x: x.sum(1),
    ],
)
def test_the_faster_loops_equal_torchs_own(fn):
    x = 5 * torch.randn(64, 32, 70, generator=torch.Generator().manual_seed(0))
    dy = torch.ones_like(fn(x))

    def both(x, dy):
        return with_gradients(fn, (x.detach().requires_grad_(),), dy)

    torch.testing.assert_close(make_fx(both, FASTER_LOOPS)(x, dy)(x, dy), both(x, dy), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(("kernel", "seed"), list(product([attend, attend_in_blocks], range(16))))
def test_attention_equals_its_definition(kernel, seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    length, causal, window = r.choice([4, 200, 300, 1200]), r.random() < 0.8, r.choice([None, None, 3, 600])
    documents = r.choice([None, (torch.rand(2, length) < 0.05).cumsum(1)])
    spans = r.choice([[range(length)], [range(length // 4, length // 2), range(length // 2, 3 * length // 4)]])
    at = torch.tensor([position for span in spans for position in span])
    q = torch.randn(2, len(at), 4, 8, requires_grad=True)
    k, v = (torch.randn(2, length, 2, 8, requires_grad=True) for _ in "kv")

    dy, options = torch.randn_like(q), AttentionOptions(causal=causal, window=window, documents=documents)
    if causal and seed % 3 == 0:
        options = AttentionOptions(window=window, ends=PairsCase(rows=2, length=length).batch(seed)["ends"])
    found = with_gradients(lambda *xs: kernel(*xs, spans, options), (q, k, v), dy)
    expected = with_gradients(lambda *xs: attention_by_definition(*xs, spans, options), (q, k, v), dy)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(64, 64, 64), (2048, 256, 704), (33, 4096, 1000)])
def test_the_faster_products_are_still_fp32(shape):
    torch.manual_seed(0)
    a, b, before = torch.randn(shape[:2]), torch.randn(shape[1:]), torch.backends.mkldnn.matmul.fp32_precision
    with fastest_products():
        found = [
            a @ b,
            a.T.contiguous().T @ b,
            torch.zeros(len(a), shape[2]).addmm_(a, b),
            (a.expand(2, -1, -1) @ b.expand(2, -1, -1))[1],
        ]
    assert all((each - a.double() @ b.double()).abs().max() < 1e-5 * shape[1] ** 0.5 for each in found)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
