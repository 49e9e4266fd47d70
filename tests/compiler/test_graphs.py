"""What the traced graphs hold and do, read off the graphs themselves."""

import pytest
import torch

import ftrain as ft
from ftrain.backends.collectives import Group
from ftrain.backends.cpu import Cpu
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import TraceContext
from ftrain.compiler.pieces import microbatch_like, trace_pieces
from ftrain.core.nodes import value
from ftrain.plan.plan import make_plan


def graphs(model, rows=2, length=64, names=("tokens", "targets"), microbatches=1, **options):
    batch = dict.fromkeys(names, Value((rows, length), (rows, length), torch.int64))
    return trace_pieces(make_plan(model, **options), TraceContext(), batch, microbatches, train=True)


def tensors(*each):
    found = (value(node) for graph in each if graph for node in graph.nodes.nodes)
    return [x for x in found if isinstance(x, torch.Tensor)]


def products(graph):
    return sum(node.target is torch.ops.aten.mm.default for node in graph.nodes.nodes)


def test_each_remat_keeps_less_and_only_full_redoes_products_with_weights():
    blocks = [graphs(ft.models.llama(layers=1), remat=remat)[1] for remat in ("none", "selective", "full")]
    kept = [sum(value(n).numel() for n in b.backward.nodes.nodes if n.name.startswith("saved")) for b in blocks]
    assert kept[0] > kept[1] > kept[2] == 0
    assert [products(block.backward) for block in blocks] == [14, 14, 20]


@pytest.mark.parametrize("is_slow", [False, True])
def test_selective_keeps_the_result_of_attention_and_not_its_scores(is_slow):
    backend = Cpu(has_slow_mkl=is_slow)
    block = graphs(ft.models.llama(layers=1, width=64, heads=4), length=100, remat="selective", backend=backend)[1]
    saved = [value(node) for node in block.backward.nodes.nodes if node.name.startswith("saved")]
    assert saved and all(list(x.shape).count(100) < 2 for x in saved)
    redone = [str(node.target) for node in block.backward.nodes.nodes if "backward" not in str(node.target)]
    assert not any("attention" in name for name in redone)
    assert sum("bmm" in name for name in redone) == (5 if is_slow else 0)


def test_selective_keeps_no_scores_of_keys_from_other_ranks():
    backend = Cpu(has_slow_mkl=True)
    plan = make_plan(ft.models.llama(layers=1, width=64, heads=4), ft.Mesh(cp=2), remat="selective", backend=backend)
    batch = microbatch_like(plan, dict.fromkeys(("tokens", "targets"), torch.zeros(2, 100, dtype=torch.int64)), 2)
    block = trace_pieces(plan, TraceContext(cp=Group("cp", 2)), batch, 1, train=True)[1]
    saved = [value(node) for node in block.backward.nodes.nodes if node.name.startswith("saved")]
    # Two rows of four heads, for each of the rank's two spans of 25 queries.
    assert [tuple(x.shape) for x in saved if len(x) == 8] == [(8, 25, 16)] * 2


@pytest.mark.parametrize(("family", "products_in"), [("llama", 2), ("gpt2", 1)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_feed_forward_layer_keeps_its_first_products_and_not_its_activation(family, products_in, precision):
    block = graphs(ft.models.preset(family, layers=1, width=64, heads=4, ffn=328), precision=precision)[1]
    saved = [value(node) for node in block.backward.nodes.nodes if node.name.startswith("saved")]
    assert sum(328 in x.shape for x in saved) == products_in


@pytest.mark.parametrize(("is_slow", "window", "is_fused"), [(False, 600, True), (False, 9, False), (True, 600, False)])
def test_a_cpu_uses_the_fused_attention_where_it_is_fast_and_needs_no_mask(is_slow, window, is_fused):
    backend = Cpu(has_slow_mkl=is_slow)
    block = graphs(ft.models.llama(layers=1, window=window), length=512, backend=backend)[1]
    (kernel,) = [str(node.target) for node in block.forward.nodes.nodes if "attention" in str(node.target)]
    assert ("scaled_dot_product" in kernel) == is_fused


def test_equal_blocks_share_their_graphs():
    assert len(set(map(id, graphs(ft.models.llama(layers=32))))) == 3


def test_no_graph_holds_the_logits_or_a_second_copy_of_an_accumulated_table():
    embed, _, head = graphs(ft.models.llama(layers=1, vocab=5003), microbatches=2)
    for graph in (embed.backward, head.backward):
        assert all(
            node.op == "placeholder" or 5003 not in getattr(value(node), "shape", ())
            for node in graph.nodes.nodes
            if "add_" not in node.name
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_documents_and_windows_build_no_full_length_mask(precision):
    model = ft.models.llama(layers=1, window=3000)
    block = graphs(model, 1, 4096, ("tokens", "targets", "documents"), precision=precision)[1]
    assert all(list(x.shape).count(4096) < 2 for x in tensors(block.constants, block.forward, block.backward))
