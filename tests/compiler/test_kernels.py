import random
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention

from ftrain.compiler.kernels import sparse_attention
from ftrain.compiler.kernels.attention import attend_in_blocks
from ftrain.compiler.kernels.head import HeadLosses, HeadOptions
from ftrain.compiler.kernels.loops import FASTER_LOOPS
from ftrain.compiler.kernels.sparse_attention import attend_sparsely
from ftrain.nn.attention import attend
from ftrain.runtime.host import fastest_products


def with_gradients(fn, inputs, dy):
    y = fn(*inputs)
    return y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))


@pytest.mark.parametrize("seed", range(12))
def test_the_tiled_head_equals_cross_entropy_in_float64(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    rows, vocab, spread = r.randint(1, 70), r.randint(2, 300), r.choice([0.1, 1, 30])
    x, head = (spread * torch.randn(rows, 8)).requires_grad_(), torch.randn(vocab, 8, requires_grad=True)
    valid = torch.rand(rows) < 0.7
    targets, dy = torch.where(valid, torch.randint(vocab, (rows,)), -100), torch.rand(rows) * valid
    options = [int(each) for each in HeadOptions(r.randint(1, 40), r.randint(1, 99), False, 1, False)]
    found = with_gradients(lambda *xs: HeadLosses.apply(*xs, targets, valid, options, ""), (x, head), dy)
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
    inputs, options = (x.requires_grad_(), head.requires_grad_()), [int(n) for n in HeadOptions(4, 7, False, 1, False)]
    found = with_gradients(lambda *xs: HeadLosses.apply(*xs, targets, targets >= 0, options, ""), inputs, torch.ones(9))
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


@pytest.fixture
def flex_on_a_cpu(monkeypatch):
    """Uncompiled, FlexAttention is plain operators, and only a check keeps its gradient from a CPU."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(sparse_attention, "_compiled", lambda fn: fn)


@pytest.mark.parametrize(
    ("kernel", "seed"), [*product([attend, attend_in_blocks], range(16)), *product([attend_sparsely], [1, 2])]
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_attention_equals_its_definition(kernel, seed, flex_on_a_cpu):
    r = random.Random(seed)
    torch.manual_seed(seed)
    length, causal, window = r.choice([4, 200, 300, 1200]), r.random() < 0.8, r.choice([None, None, 3, 600])
    documents = r.choice([None, (torch.rand(2, length) < 0.05).cumsum(1)])
    spans = r.choice([[range(length)], [range(length // 4, length // 2), range(length // 2, 3 * length // 4)]])
    at = torch.tensor([position for span in spans for position in span])
    q = torch.randn(2, len(at), 4, 8, requires_grad=True)
    k, v = (torch.randn(2, length, 2, 8, requires_grad=True) for _ in "kv")

    def definition(q, k, v):
        behind = at[:, None] - torch.arange(length)
        seen = ((behind >= 0) | (not causal)) & (behind < (window or length))
        if documents is not None:
            seen = seen & (documents[:, None, at, None] == documents[:, None, None, :])
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)) / 8**0.5
        return torch.einsum(
            "bhqk,bkhd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v.repeat_interleave(2, 2)
        )

    dy = torch.randn_like(q)
    found = with_gradients(lambda *xs: kernel(*xs, spans, causal, window, documents), (q, k, v), dy)
    torch.testing.assert_close(found, with_gradients(definition, (q, k, v), dy), rtol=1e-4, atol=1e-4)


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
