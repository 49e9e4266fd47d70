"""The values in a piece that depend on no input. They are computed, and sent to the device, only once."""

from collections.abc import Container, Iterator, MutableMapping

from torch import Tensor, fx
from xxhash import xxh3_128_hexdigest

from ftrain.backends.operators import is_on_device, is_on_host
from ftrain.compiler.graph import Graph
from ftrain.core.nodes import aten, call, is_view, value

# Larger tables are recomputed at each call: a fused loop makes a mask faster than memory delivers it.
_MOST_ELEMENTS = 1 << 20


def make_uploads_explicit(graph: fx.Graph, inputs: Container[fx.Node]) -> None:
    """Adds a node for each upload that an operator would do by itself, as indexing does with host indices."""
    fixed = _without_inputs(graph, inputs)
    for node in list(graph.nodes):
        if not is_on_device(node) or node.target is aten._to_copy.default:
            continue
        for operand in node.all_input_nodes:
            # A kernel takes a host scalar by value.
            if operand in fixed and is_on_host(operand) and value(operand).ndim > 0:
                device = value(node).device
                upload = call(aten._to_copy.default, operand, before=node, like=value(operand).to(device))
                upload.kwargs = {"device": device}
                node.replace_input_with(operand, upload)


def find_constants(graph: fx.Graph, inputs: Container[fx.Node]) -> Iterator[fx.Node]:
    """Yields the nodes to compute once: small tables, such as rotary's cosines, and uploads of any size.

    An upload makes the host wait, and cannot be part of a CUDA graph.
    """
    fixed = _without_inputs(graph, inputs)
    tables: set[fx.Node] = set()
    for node in graph.nodes:
        if node not in fixed:
            continue
        is_upload = is_on_device(node) and any(map(is_on_host, node.all_input_nodes))
        is_range = getattr(node.target, "overloadpacket", None) is aten.arange
        if node.op == "get_attr" or is_upload:
            tables.add(node)
            yield node
        elif is_range or not tables.isdisjoint(node.all_input_nodes):
            tables.add(node)
            if isinstance(value(node), Tensor) and not is_view(node) and value(node).numel() <= _MOST_ELEMENTS:
                yield node


def compute_constants(graph: Graph, known: MutableMapping[str, Tensor]) -> list[Tensor]:
    """Runs a graph of constants. Those that are `known` by their formula are shared, and the others added to it.

    Training and evaluation, for one, have the same masks.
    """
    *nodes, output = graph.nodes.nodes
    formulas: dict[fx.Node, str] = {}
    for node in nodes:
        # A tensor that the model brings along has no formula, and nor has what is made from it.
        if node.op == "call_function" and all(operand in formulas for operand in node.all_input_nodes):
            arguments = fx.map_arg((node.args, node.kwargs), formulas.__getitem__)
            formulas[node] = xxh3_128_hexdigest(repr((node.target, arguments)).encode())
    constants = []
    for node, tensor in zip(output.args[0], graph.module(), strict=True):
        constants.append(known.setdefault(formulas[node], tensor) if node in formulas else tensor)
    return constants


def _without_inputs(graph: fx.Graph, inputs: Container[fx.Node]) -> set[fx.Node]:
    """Returns the nodes that are computed from none of `inputs`, which need not all be the graph's placeholders."""
    fixed: set[fx.Node] = set()
    for node in graph.nodes:
        if node not in inputs and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    return fixed
