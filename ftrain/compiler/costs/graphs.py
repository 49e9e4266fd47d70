"""One graph's arithmetic, memory traffic, peak memory and collectives, read off its nodes."""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ftrain.compiler.graph import (
    CAUSE,
    REDONE,
    USEFUL,
    Graph,
    group_of,
    is_collective,
    is_elementwise,
    is_view,
    name_of,
    producer,
    value,
)
from ftrain.compiler.kernels.attention import attention_backward, attention_forward, attention_workspace, keys_seen
from ftrain.compiler.kernels.collectives import Group, Wire, gather_wire
from ftrain.compiler.kernels.head import HeadOptions, head_gradients, head_losses, head_pass_
from ftrain.compiler.kernels.swapping import by_swaps, swaps_wire
from ftrain.core.torch_internals import collectives, mutates

_NAMES = {
    "all_to_all_single": "all_to_all",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
}
_REDUCTIONS = ("sum", "mean", "amax", "_softmax", "_softmax_backward_data", "copy_")


class Collective(NamedTuple):
    op: str
    axis: str
    bytes: int
    """Of the tensor that this rank hands in."""
    cause: str


@dataclass
class GraphCost:
    flops: float = 0
    attention_flops: float = 0
    surplus_flops: float = 0
    """The part of those two that repeats the forward pass."""
    traffic: int = 0
    """Bytes that work other than products reads and writes."""
    calls: int = 0
    peak: int = 0
    """Beyond its inputs."""
    outputs: list[int] = field(default_factory=list)
    """The new bytes that each output holds."""
    collectives: Counter[Collective] = field(default_factory=Counter)


def graph_cost(graph: Graph, axes: Mapping[str, str], fused: bool) -> GraphCost:
    """`axes` names process groups; any other is tp's. With `fused`, elementwise chains never reach memory."""
    nodes, cost = list(graph.nodes.nodes), GraphCost()
    owner: dict[fx.Node, fx.Node] = {}
    for node in nodes[:-1]:
        aliases = is_view(node) or node.target is collectives.wait_tensor.default or _writes_in_place(node)
        owner[node] = owner[producer(node).all_input_nodes[0]] if aliases else node
    readers: dict[fx.Node, list[fx.Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in node.all_input_nodes if owner.get(node, node) is node or _writes_in_place(node) else ():
            readers[owner[source]].append(node)
    virtual = {n for n in nodes if fused and is_elementwise(n) and all(map(_absorbs, readers[n]))}
    # A fused value is made where it is used, so what it is made from lives until then.
    order = {node: index for index, node in enumerate(nodes)}
    last: dict[fx.Node, int] = {}
    for node in reversed(nodes):
        last[node] = max(
            (last[each] if each in virtual else order[each] for each in readers[node]), default=order[node]
        )

    def size(node: fx.Node) -> int:
        return _bytes(node) if node.op == "call_function" and owner[node] is node and node not in virtual else 0

    freed, held = Counter[int](), 0
    for index, node in enumerate(nodes[:-1]):
        held += size(node)
        freed[last[node]] += size(node)
        works = node.op == "call_function" and node.target is not operator.getitem and not is_view(node)
        workspace = _add_work(cost, node, axes, virtual, owner) if works else 0
        cost.peak, held = max(cost.peak, held + workspace), held - freed[index]
    counted: set[fx.Node] = set()
    for node in nodes[-1].args[0]:
        cost.outputs.append(0 if owner[node] in counted else size(owner[node]))
        counted.add(owner[node])
    return cost


def _add_work(
    cost: GraphCost, node: fx.Node, axes: Mapping[str, str], virtual: set[fx.Node], owner: Mapping[fx.Node, fx.Node]
) -> int:
    """Returns the bytes that `node` needs while it runs, its several results among them."""
    name, cause = name_of(node), node.meta.get(CAUSE, "DTensor, unasked")
    shapes = [value(each).shape for each in node.args if isinstance(each, fx.Node) and isinstance(value(each), Tensor)]
    workspace = sum(_bytes(user) for user in node.users if user.target is operator.getitem)
    flops = attention = 0.0
    cost.calls += node not in virtual
    if is_collective(node):
        x, op = value(node.all_input_nodes[0]), _NAMES.get(name, name.rstrip("_"))
        wire = swaps_wire(x.numel(), *node.args[1:4]) if node.target is by_swaps else Wire(op, x.numel(), 0)  # type: ignore[arg-type]
        axis = axes.get(group_of(node), "tp")
        cost.collectives[Collective(wire.op, axis, wire.sent * x.itemsize, cause)] += wire.calls
    elif node.target in (head_losses, head_gradients, head_pass_):
        flops, workspace = _head(cost, node, workspace)
    elif node.target in (attention_forward, attention_backward):
        q, k = shapes[node.target is attention_backward :][:2]
        # Its backward pass makes the scores again.
        attention = (4 if node.target is attention_forward else 10) * prod(q) * keys_seen(k[2], *node.args[-2:])
        cost.surplus_flops += attention / 5 * (node.target is attention_backward)
        workspace += attention_workspace(q, k[2]) * (1 + (node.target is attention_backward))
    elif name.startswith("sparse_attention"):
        q, k = shapes["backward" in name :][:2]
        # Its backward pass repeats the forward one, and then makes the scores again.
        attention = (14 if "backward" in name else 4) * prod(q) * keys_seen(k[1], *node.args[-2:])
        cost.surplus_flops += attention * 6 / 14 * ("backward" in name)
    elif "scaled_dot_product" in name and "attention" in name:
        q, k = shapes["backward" in name :][:2]
        attention = (10 if "backward" in name else 4) * prod(q) * keys_seen(k[2], any(a is True for a in node.args), 0)
        cost.surplus_flops += attention / 5 * ("backward" in name)
    elif name.endswith("mm") or name == "add_product_":
        a, b = shapes[name in ("addmm", "baddbmm", "add_product_") :][:2]
        flops = 2 * prod(a) * b[-1]
    elif name == "convolution":
        flops = 2 * value(node).numel() * prod(shapes[1][1:])
    elif name == "convolution_backward":
        flops = 2 * prod(shapes[0]) * prod(shapes[2][1:]) * sum(node.args[-1][:2])  # type: ignore[index, arg-type]
    elif name != "add_rows_" and node.target is not collectives.wait_tensor.default:
        read = [each for each in node.all_input_nodes[name == "embedding" :] if owner[each] not in virtual]
        cost.traffic += sum(min(_bytes(each), _bytes(owner[each]) or _bytes(each)) for each in read)
        cost.traffic += _bytes(node) * (node not in virtual)
    cost.flops, cost.attention_flops = cost.flops + flops, cost.attention_flops + attention
    cost.surplus_flops += (flops + attention) * (1 if node.meta.get(REDONE) else 1 - node.meta.get(USEFUL, 1))
    return workspace


def _head(cost: GraphCost, node: fx.Node, results: int) -> tuple[float, int]:
    """As if every token had a target."""
    x, head = (value(each) for each in node.all_input_nodes[:2])
    options = HeadOptions(*node.args[4])  # type: ignore[misc]
    chunks = [len(each) for each in torch.empty(len(x), 0).chunk(-(-len(x) // options.rows))]
    for rows in chunks if options.ranks > 1 else ():
        wire = gather_wire(2 * rows, Group("", options.ranks, options.swaps))
        cost.collectives[Collective(wire.op, "tp", 4 * wire.sent, "cross_entropy's softmax")] += wire.calls
    logits = len(x) * len(head)
    cost.traffic += 3 * logits * x.itemsize * (options.tile * options.rows > 1 << 22)
    products = 1 if node.target is head_losses else 2 + bool(node.args[-1])
    return 2.0 * products * logits * x.shape[1], results + chunks[0] * (len(head) + 4 * x.shape[1]) * x.itemsize


def _bytes(node: fx.Node) -> int:
    return value(node).numel() * value(node).itemsize if isinstance(value(node), Tensor) else 0


def _writes_in_place(node: fx.Node) -> bool:
    return mutates(node.target) and node.target is not head_pass_


def _absorbs(node: fx.Node) -> bool:
    return is_elementwise(node) or name_of(node) in _REDUCTIONS
