"""Finds the part of a backward pass that can wait: the products that only the weights' gradients need."""

from collections.abc import Mapping, Sequence

from torch import fx

from ftrain.backends.operators import PRODUCTS
from ftrain.compiler.graph import Source
from ftrain.core.nodes import ancestors, base, is_view, producer


def split(
    nodes: Sequence[fx.Node], results: Sequence[fx.Node], effects: Sequence[fx.Node], sources: Mapping[fx.Node, Source]
) -> tuple[list[fx.Node], list[fx.Node], list[fx.Node]]:
    """Returns the `effects` that stay with the `results`, those that wait, and the tensors that these then need.

    Other work, such as a norm's gradient, stays: it would hold as much memory, and no longer fuse.
    """
    needed = {producer(node) for node in ancestors(results)}
    waiting: set[fx.Node] = set()
    for node in nodes:
        if node not in needed and (node.target in PRODUCTS or not waiting.isdisjoint(node.all_input_nodes)):
            waiting.add(node)
    later = [each for each in effects if each in waiting and each not in needed]
    read = ancestors(later, stop=lambda node: node not in waiting and not is_view(node))
    operands = (base(node) for node in read if node not in waiting)
    return (
        [each for each in effects if each not in later],
        later,
        [node for node in dict.fromkeys(operands) if node not in sources or sources[node][0] != "totals"],
    )
