"""The CUDA backend's kernels against plain arithmetic: on a card if there is one, and on CPU tensors always."""

import random
import re
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ftrain.backends import backend_for
from ftrain.backends.collectives import Group
from ftrain.backends.cuda.attention import attend_by_edges
from ftrain.backends.cuda.block_attention import BLOCK_ATTENTION, attend_by_blocks
from ftrain.backends.cuda.block_masks import BLOCK, block_mask
from ftrain.backends.cuda.edges import DocumentEdges
from ftrain.backends.tables import Listed, RowsWithLoss
from ftrain.core.torch_internals import flash_backward, flash_forward
from ftrain.primitives.masks import AttentionOptions
from ftrain.runtime.batches import tabulate
from tests.support.gpu import INTERPRETS, ON_A_CARD, GpuOnCpu
from tests.support.kernels import attention_by_definition, with_gradients
from tests.support.pairs import PairsCase
from tests.support.runs import ROOT


@pytest.fixture(params=["cpu", pytest.param("card", marks=ON_A_CARD)])
def cuda(request):
    backend = backend_for("cuda") if request.param == "card" else GpuOnCpu()
    torch.manual_seed(0)
    return backend


def error(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(float((a.detach().cpu().double() - b.detach()).norm() / b.detach().norm()) for a, b in pairs)


def narrow(cuda, *shape):
    """The same values twice: in bf16 on the device, and in fp64."""
    x = torch.randn(shape).bfloat16()
    return x.to(cuda.device).requires_grad_(), x.double().requires_grad_()


def lister_of(values, device, spare=0):
    def lister(table):
        entries = tabulate(table, values, counts := np.zeros(1, np.int64))
        return Listed(entries[0].to(device), torch.tensor(counts + spare))

    return lister


def test_attention_by_edges_equals_its_definition(cuda):
    for seed in range(24):
        r = random.Random(seed)
        length, size, kv_heads = r.choice([8, 200, 520]), r.choice([8, 64, 72, 128]), r.choice([1, 4])
        causal, window = r.choice([(True, None), (True, None), (True, 2), (True, 37), (False, None)])
        documents = r.choice([None, *[(torch.rand(3, length) < rate).cumsum(1) for rate in (0.01, 0.2)]])
        quarters = [range(n * length // 4, (n + 1) * length // 4) for n in range(4)]
        spans = r.choice([[range(length)], [quarters[0], quarters[3]], quarters[1:3]])
        heads = [(sum(map(len, spans)), 4), (length, kv_heads), (length, kv_heads), (sum(map(len, spans)), 4)]
        (*ours, dy), (*wide, wide_dy) = zip(*(narrow(cuda, 3, *each, size) for each in heads), strict=True)
        mask, lister = (
            (spans, AttentionOptions(causal=causal, window=window, documents=documents)),
            lister_of(documents, cuda.device, spare=1),
        )
        found = with_gradients(lambda *x, rest=(*mask, lister): attend_by_edges(*x, *rest), ours, dy)
        expected = with_gradients(lambda *x, mask=mask: attention_by_definition(*x, *mask), wide, wide_dy)
        assert error(found, expected) < 0.02, seed


def test_attention_over_shared_prompts_equals_its_definition(cuda):
    for seed in range(8):
        r = random.Random(seed)
        length, window = r.choice([16, 200]), r.choice([None, 5])
        ends = PairsCase(rows=3, length=length).batch(seed)["ends"]
        quarters = [range(n * length // 4, (n + 1) * length // 4) for n in range(4)]
        spans = r.choice([[range(length)], [quarters[0], quarters[3]], quarters[1:3]])
        heads = [(sum(map(len, spans)), 4), (length, 2), (length, 2), (sum(map(len, spans)), 4)]
        (*ours, dy), (*wide, wide_dy) = zip(*(narrow(cuda, 3, *each, 8) for each in heads), strict=True)
        mask, lister = (spans, AttentionOptions(window=window, ends=ends)), lister_of(ends, cuda.device, spare=1)
        found = with_gradients(lambda *x, rest=(*mask, lister): attend_by_edges(*x, *rest), ours, dy)
        expected = with_gradients(lambda *x, mask=mask: attention_by_definition(*x, *mask), wide, wide_dy)
        assert error(found, expected) < 0.02, seed


def random_mask(seed, length):
    """Returns the spans of two rows' queries, and any options that the block kernel takes."""
    r = random.Random(seed)
    quarters = [range(n * length // 4, (n + 1) * length // 4) for n in range(4)]
    spans = r.choice([[range(length)], [quarters[0], quarters[3]], quarters[1:3]])
    if seed % 3 == 0:
        return spans, AttentionOptions(ends=PairsCase(rows=2, length=length).batch(seed)["ends"])
    causal, window = r.choice([(True, None), (True, 2), (True, 150), (False, None), (False, 70)])
    documents = (torch.rand(2, length) < r.choice([0.004, 0.2])).cumsum(1)
    # Numbers may come back, and be of any size.
    documents = r.choice([None, documents, documents % 2, -documents << 33])
    return spans, AttentionOptions(causal=causal, window=window, documents=documents)


def test_a_block_mask_lists_every_block_that_is_seen_and_spares_only_whole_ones_the_mask():
    torch.manual_seed(0)
    whole_blocks = 0
    for seed in range(60):
        length = random.Random(seed).choice([64, 200, 520])
        (*_, span), options = random_mask(seed, length)
        mask = block_mask(options, 2, span, length, torch.device("cpu"))
        visible = options.visible(span, range(length), "cpu").expand(2, 1, -1, -1).float()
        some = F.max_pool2d(visible, BLOCK, ceil_mode=True)[:, 0] > 0
        every = F.max_pool2d(-visible, BLOCK, ceil_mode=True)[:, 0] < 0
        for table, is_seen, is_whole in ((mask.by_queries, some, every), (mask.by_keys, some.mT, every.mT)):
            blocks = torch.arange(is_seen.shape[2])
            first, stop, first_whole, stop_whole = table.split(1, 2)
            assert not (is_seen & ((blocks < first) | (blocks >= stop))).any(), seed
            unmasked = (blocks >= first_whole) & (blocks < stop_whole)
            assert not (unmasked & ~is_whole).any(), seed
            whole_blocks += int(unmasked.sum())
    assert whole_blocks > 100


def test_a_block_mask_skips_the_blocks_of_other_documents():
    documents = torch.arange(4 * BLOCK)[None] // (2 * BLOCK)
    mask = block_mask(AttentionOptions(documents=documents), 1, range(4 * BLOCK), 4 * BLOCK, torch.device("cpu"))
    assert mask.by_queries[0, :, :2].tolist() == [[0, 1], [0, 2], [2, 3], [2, 4]]


def test_attention_by_blocks_equals_its_definition(cuda):
    if not cuda.can_use(BLOCK_ATTENTION):
        pytest.skip("needs Hopper, or Triton's interpreter")
    # The interpreter is slow.
    for seed in range(1, 4 if cuda.device == "cpu" else 9):
        r = random.Random(seed)
        length = 136 if cuda.device == "cpu" else r.choice([8, 200, 520])
        size = r.choice([16, 80, 128])
        spans, options = random_mask(seed, length)
        queries = sum(map(len, spans))
        heads = [(queries, 2), (length, 1), (length, 1), (queries, 2)]
        (*ours, dy), (*wide, wide_dy) = zip(*(narrow(cuda, 2, *shape, size) for shape in heads), strict=True)
        on_device = pytree.tree_map_only(torch.Tensor, lambda x: x.to(cuda.device), options)
        actual = with_gradients(partial(attend_by_blocks, spans=spans, options=on_device), ours, dy)
        expected = with_gradients(lambda *x, mask=(spans, options): attention_by_definition(*x, *mask), wide, wide_dy)
        assert error(actual, expected) < 0.02, seed


@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (4, 0)])
def test_flash_attention_is_called_as_torchs_varlen_attn_calls_it(window):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "torch_attn":
                with self:
                    return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
            if "flash" in func.name():
                shown = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in args]
                # The last two of the backward pass are dropout's.
                calls.append((shown[:12], kwargs))
            return func(*args, **(kwargs or {}))

    calls, edges = [], torch.tensor([0, 3, 9], dtype=torch.int32)
    q, k, v = (torch.randn(9, 2, 8, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv")
    with Calls():
        y = varlen_attn(q, k, v, edges, edges, 9, 9, window_size=window)
        torch.autograd.grad(y, (q, k, v), torch.ones_like(y))
        with torch.no_grad():
            y, log_sums = flash_forward(q, k, v, edges, edges, 9, 9, window)
            flash_backward(y, q, k, v, y, log_sums, edges, edges, 9, 9, window)
    assert len(calls) == 4 and calls[:2] == calls[2:]


def test_edges_are_refused_for_a_document_that_comes_back():
    table, counts = DocumentEdges(range(4), range(4)), np.zeros(1, np.int64)
    assert tabulate(table, torch.tensor([[5, 5, 0, 0], [0, 5, 5, -1]]), counts)[0, 0, :7].tolist() == [
        0,
        2,
        4,
        5,
        7,
        8,
        8,
    ]
    assert tabulate(table, torch.tensor([[0, 0, 0, 0], [5, 0, 5, 5]]), counts) is None


@pytest.mark.parametrize("compiled", [False, True])
def test_the_head_equals_cross_entropy_in_float64(cuda, compiled):
    if cuda.device == "cpu":
        cuda = GpuOnCpu(has_triton=compiled and INTERPRETS)
    cases = [(5, 7, 1.0, None, 0), (140, 256, 0.3, None, 0), (40, 8300, 0.7, None, 0), (130, 300, 0.01, None, 0)]
    for rows, vocab, share, cap, z_loss in [*cases, (20, 300, 0.7, 3.0, 0), (20, 300, 0.7, 5.0, 0.2)]:
        (x, wide_x), (head, wide_head) = narrow(cuda, rows, 16), narrow(cuda, vocab, 16)
        targets = torch.randint(vocab, (rows,)).masked_fill(torch.arange(rows).flip(0) >= share * rows, -100)
        ids, lister = targets.to(cuda.device), lister_of(targets[None], cuda.device)
        scores = cuda.score(x, head, ids, ids >= 0, cap, 32, Group("", 1), lister, compiled)
        total = -scores.log_probs.sum() + (z_loss and z_loss * scores.z.sum())
        logits = cap * torch.tanh(wide_x @ wide_head.T / cap) if cap else wide_x @ wide_head.T
        exact = (
            F.cross_entropy(logits, targets, reduction="sum")
            + z_loss * logits[targets >= 0].logsumexp(1).square().sum()
        )
        found, expected = (
            [y, *torch.autograd.grad(y / 2, xs)] for y, xs in ((total, (x, head)), (exact, (wide_x, wide_head)))
        )
        assert error(found, expected) < 0.03, (rows, vocab)


def test_the_head_multiplies_only_the_rows_that_carry_a_loss():
    targets, cuda = torch.full((1, 2048), -100), GpuOnCpu(has_triton=False)
    targets[0, 100:2000:5] = 1
    assert int(lister_of(targets, "cpu")(RowsWithLoss()).used) == 512
    x, head, ids = torch.randn(2048, 8), torch.randn(128, 8), targets[0]
    with mock.patch("torch.mm", side_effect=torch.mm) as mm:
        cuda.score(x, head, ids, ids >= 0, None, 1024, Group("", 1), lister_of(targets, "cpu"), False)
    assert [len(call.args[0]) for call in mm.call_args_list] == [512]


def test_only_the_backends_ask_which_device_they_are_on():
    asking = re.compile(r"is_cpu|is_cuda|torch\.cuda|torch\.accelerator|[=!]= \"(cpu|cuda)\"")
    files = [file for file in (ROOT / "ftrain").rglob("*.py") if "backends" not in file.relative_to(ROOT).parts]
    assert files and not [file.name for file in files if asking.search(file.read_text())]
