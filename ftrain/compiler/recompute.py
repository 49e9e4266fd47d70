"""Which of the forward pass's values are kept for the backward pass, which redoes the rest."""

from collections.abc import Container, Sequence

from torch import Tensor, fx

from ftrain.backends.operators import PRODUCTS
from ftrain.compiler.graph import arrives_by, group_of, is_collective
from ftrain.core.nodes import EARLY, ancestors, base, is_elementwise, is_view, producer, value


def kept(
    forward: Sequence[fx.Node], activations: Container[fx.Node], remat: str, cp_group: str, redoes_wide: bool
) -> set[fx.Node]:
    """Returns the nodes of the forward pass whose values are saved for the backward pass under `remat`.

    `forward` is in order, and `activations` are its inputs other than weights.

    "selective" keeps what products, collectives and reductions return, except attention's scores. "none" keeps those
    too, and what products take, so that only elementwise work is redone. With `redoes_wide`, it leaves out the wide
    activation of a feed-forward layer, whose gradient reads the same values anyway. What comes from weights alone (a
    cast), from positions alone (a mask) or from other cp ranks (the keys of the whole row) is never kept.
    """
    if remat == "full":
        return set()
    results: set[fx.Node] = set()
    operands: set[fx.Node] = set()
    own: set[fx.Node] = set()
    for node in forward:
        inputs = producer(node).all_input_nodes
        if collective := arrives_by(node):
            if group_of(collective) != cp_group:
                results.add(node)
        elif producer(node).target in PRODUCTS and not (
            remat == "selective" and _is_scores(producer(node), activations)
        ):
            results.add(node)
            operands.update(map(base, inputs))
        if node.meta.get(EARLY) and not is_view(node):
            operands.add(node)
        if node in results or node in activations:
            own.add(node)
        elif not is_collective(node) and any(each in own for each in inputs):
            own.add(node)
            if not is_view(node) and 0 < 2 * _numel(node) <= max(map(_numel, inputs)):
                results.add(node)
    taken, widest = set(), max((_numel(node) for node in own if node in activations), default=0)
    for node in operands & own if remat == "none" else ():
        between = set(ancestors([node], stop=results.__contains__)) & own - results
        if (
            not redoes_wide
            or _numel(node) <= widest
            or not all(is_view(each) or is_elementwise(each) for each in between)
        ):
            taken.add(node)
    return {node for node in results | taken if isinstance(value(node), Tensor)}


def _is_scores(product: fx.Node, activations: Container[fx.Node]) -> bool:
    """Returns whether a product looks like attention's scores: larger than each operand, all from activations."""
    return all(
        _numel(operand) < _numel(product) and any(each in activations for each in ancestors([operand]))
        for operand in product.all_input_nodes
    )


def _numel(node: fx.Node) -> int:
    return value(node).numel() if isinstance(value(node), Tensor) else 0
