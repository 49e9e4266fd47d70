"""What the traced graphs hold and do, read off the graphs themselves."""

import pytest
import torch

import ftrain as ft
from ftrain.compiler.graph import value
from ftrain.compiler.lowering import Site
from ftrain.compiler.pieces import Value, trace_pieces
from ftrain.compiler.plan import make_plan


def graphs(model, rows=2, length=64, names=("tokens", "targets"), microbatches=1, **options):
    batch = dict.fromkeys(names, Value((rows, length), (rows, length), torch.int64))
    return trace_pieces(make_plan(model, **options), Site(), batch, microbatches, train=True)


def tensors(*each):
    found = (value(node) for graph in each if graph for node in graph.nodes.nodes)
    return [x for x in found if isinstance(x, torch.Tensor)]


def products(graph):
    return sum(node.target is torch.ops.aten.mm.default for node in graph.nodes.nodes)


def test_each_remat_keeps_less_and_only_full_redoes_products():
    blocks = [graphs(ft.models.llama(layers=1), remat=remat)[1] for remat in ("none", "selective", "full")]
    kept = [sum(value(n).numel() for n in b.backward.nodes.nodes if n.name.startswith("saved")) for b in blocks]
    assert kept[0] > kept[1] > kept[2] == 0
    assert [products(block.backward) for block in blocks] == [14, 14, 20]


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
