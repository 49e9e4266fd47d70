"""One graph's arithmetic, memory traffic, peak memory and collectives, read off its nodes."""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, fx

from ftrain.backends.collectives import Wire
from ftrain.backends.head import head_pass_
from ftrain.backends.operators import WORK, Work
from ftrain.compiler.graph import Graph, group_of, is_collective
from ftrain.core.nodes import CAUSE, REDONE, USEFUL, is_elementwise, is_view, name_of, producer, value
from ftrain.core.torch_internals import collectives, mutates

_NAMES = {
    "all_to_all_single": "all_to_all",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
}
_REDUCTIONS = ("sum", "mean", "amax", "_softmax", "_softmax_backward_data", "copy_")


class Collective(NamedTuple):
    """A kind of collective in a step: its operation, mesh axis, size and reason."""

    op: str
    axis: str
    bytes: int
    """The size of the tensor that this rank passes in."""
    cause: str


@dataclass
class GraphCost:
    """The FLOPs, memory traffic, kernel launches, memory and collectives of one run of a graph."""

    flops: float = 0
    attention_flops: float = 0
    surplus_flops: float = 0
    """The part of `flops` and `attention_flops` that repeats the forward pass or is masked."""
    traffic: int = 0
    """The bytes that are read and written by work other than matrix products."""
    calls: int = 0
    peak: int = 0
    """The most bytes that the graph holds at once, not counting its inputs."""
    outputs: list[int] = field(default_factory=list)
    """The new bytes that each output holds."""
    collectives: Counter[Collective] = field(default_factory=Counter)


def graph_cost(graph: Graph, axes: Mapping[str, str], fused: bool) -> GraphCost:
    """Returns the cost of one run of `graph`.

    `axes` gives the mesh axis for the name of a process group; any other group has that of "", or else tp. With
    `fused`, the values inside a chain of elementwise operators never reach memory.
    """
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
    """Adds a node's work to `cost`. Returns the bytes that it needs while it runs, a tuple of results included."""
    cost.calls += node not in virtual
    if (work := _work(node)) is None:
        read = [each for each in node.all_input_nodes[name_of(node) == "embedding" :] if owner[each] not in virtual]
        traffic = sum(min(_bytes(each), _bytes(owner[each]) or _bytes(each)) for each in read)
        work = Work(traffic=traffic + _bytes(node) * (node not in virtual))
    # Only the head communicates without being a collective itself, and it does so over tp, or if shared over pp.
    axis = axes.get(group_of(node) if is_collective(node) else "", axes.get("", "tp"))
    cause = (
        node.meta.get(CAUSE, "the gradient of a torch operator") if is_collective(node) else "cross_entropy's softmax"
    )
    for wire, itemsize in work.wires:
        cost.collectives[Collective(wire.op, axis, wire.sent * itemsize, cause)] += wire.calls
    cost.flops, cost.attention_flops = cost.flops + work.flops, cost.attention_flops + work.attention_flops
    wasted = 1 if node.meta.get(REDONE) else 1 - node.meta.get(USEFUL, 1)
    cost.surplus_flops += work.surplus_flops + (work.flops + work.attention_flops) * wasted
    cost.traffic += work.traffic
    return work.workspace + sum(_bytes(user) for user in node.users if user.target is operator.getitem)


def _work(node: fx.Node) -> Work | None:
    """Returns a node's cost, or None for an operator that only reads and writes its tensors once."""
    name = name_of(node)
    if node.target in WORK:
        return WORK[node.target](node)
    if is_collective(node):
        x = value(node.all_input_nodes[0])
        return Work(wires=[(Wire(_NAMES.get(name, name.rstrip("_")), x.numel(), 0), x.itemsize)])
    return Work() if node.target is collectives.wait_tensor.default else None


def _bytes(node: fx.Node) -> int:
    return value(node).numel() * value(node).itemsize if isinstance(value(node), Tensor) else 0


def _writes_in_place(node: fx.Node) -> bool:
    return mutates(node.target) and node.target is not head_pass_


def _absorbs(node: fx.Node) -> bool:
    return is_elementwise(node) or name_of(node) in _REDUCTIONS
