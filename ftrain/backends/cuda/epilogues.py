"""Finds the work in a graph that a matmul can do in its epilogue, and merges the two.

Each rewrite spares a pass over a tensor as wide as a feed-forward layer. A graph that differs at all from a pattern is
left as it is, for cuBLAS and Inductor.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from ftrain.backends.cuda.fused_matmuls import THIN, activated_matmul, activation_gradient_matmul, thin_summed_matmuls
from ftrain.backends.cuda.products import is_matmul, operands_of, summed_products
from ftrain.core.nodes import REDONE, ancestors, aten, call, name_of, sort_topologically, value

# A longer matmul loses more by leaving cuBLAS than its activation's pass would cost.
_LONGEST_INNER = 2048


class _Matmul(NamedTuple):
    """A node that computes `x @ weight + thin_left @ thin_right + bias`. The last three may be None."""

    node: fx.Node
    x: fx.Node
    weight: fx.Node
    thin_left: fx.Node | None
    thin_right: fx.Node | None
    bias: fx.Node | None

    @property
    def terms(self) -> tuple[Any, ...]:
        """A key that is equal for matmuls that one kernel can do together."""
        thin_shape = value(self.thin_left).shape if self.thin_left else None
        return self.x, value(self.weight).shape, value(self.weight).stride(1) == 1, thin_shape, self.bias is None


def fuse_thin_matmuls(graph: fx.Graph, least_size: int) -> None:
    """Gives the thin matmul of each sum, such as LoRA's, to the epilogue of the next one."""
    for node in graph.find_nodes(op="call_function", target=summed_products):
        pairs, bias = operands_of(node)
        (thin_left, _), (x, weight) = pairs[:2]
        if _is_thin(thin_left) and _suits_kernel(x, weight, bias, least_size):
            node.target = thin_summed_matmuls


def fuse_activations(graph: fx.Graph, least_size: int) -> None:
    """Merges each activation, gated or not, with the matmuls that make its inputs."""
    for node in list(graph.nodes):
        activation = _activation_of(node)
        if not activation or not node.users:
            continue
        for product in _products_of(node):
            up = _other_factor(product, node)
            matmuls = _gate_and_up_matmuls(_before_reshapes(node.args[0]), _before_reshapes(up), least_size)
            if matmuls:
                _replace_activation(product, matmuls, activation, is_gated=True)
                break
        else:
            matmul = _as_matmul(_before_reshapes(node.args[0]), least_size)
            if matmul and not _products_of(node):
                _replace_activation(node, [matmul], activation, is_gated=False)


def fuse_activation_gradients(graph: fx.Graph, least_size: int) -> None:
    """Merges the backward pass of each activation with the matmul that makes the gradient of its result."""
    for node in list(graph.nodes):
        activation = _activation_of(node, "_backward")
        if not activation:
            continue
        arguments: Any = node.args
        incoming, gate = arguments[:2]
        gated = _gated_gradient(incoming, gate, activation) if len(incoming.users) == 1 else None
        d_hidden, inputs, gradients = incoming, [gate], [node]
        if gated:
            d_hidden, up, d_up = gated
            inputs.append(up)
            gradients.append(d_up)
        matmul = _as_matmul(_before_reshapes(d_hidden), least_size)
        is_only_use = matmul and _users_after_reshapes(matmul.node) == ({incoming, d_up} if gated else {node})
        if matmul and is_only_use and matmul.bias is None and all(_is_plain_matrix(x, d_hidden) for x in gradients):
            _replace_gradients(gradients, matmul, inputs, activation)


def _gated_gradient(incoming: fx.Node, gate: fx.Node, activation: str) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """If `incoming` is `d_hidden * up`, beside `d_up = d_hidden * activation(gate)`, returns those three nodes."""
    if not _is_product(incoming):
        return None
    for d_hidden in incoming.all_input_nodes:
        for d_up in _products_of(d_hidden):
            activated = _other_factor(d_up, d_hidden)
            if d_up is not incoming and _activation_of(activated) == activation and activated.args[0] is gate:
                return d_hidden, _other_factor(incoming, d_hidden), d_up
    return None


def _gate_and_up_matmuls(gate: fx.Node, up: fx.Node, least_size: int) -> list[_Matmul]:
    """Returns the one matmul whose halves are `gate` and `up`, or the two that make them, or none."""
    if gate.target is operator.getitem and up.target is operator.getitem:
        split: Any = gate.args[0]
        is_halves = (gate.args[1], up.args) == (0, (split, 1)) and name_of(split) in ("split", "split_with_sizes")
        if not is_halves or value(split.args[0]).shape != _doubled(gate) or value(gate).shape[-1] % 8:
            return []
        matmul = _as_matmul(_before_reshapes(split.args[0]), least_size)
        return [matmul] if matmul else []
    first = _as_matmul(gate, least_size)
    second = _as_matmul(up, least_size)
    if not first or not second or first.terms != second.terms:
        return []
    if first.thin_left and 2 * _inner(first.thin_left) > THIN:
        return []
    return [first, second]


def _replace_activation(hidden: fx.Node, matmuls: Sequence[_Matmul], activation: str, is_gated: bool) -> None:
    nodes, _, weights, thin_lefts, thin_rights, biases = (list(column) for column in zip(*matmuls, strict=True))
    if _depends_on([*weights, *thin_lefts, *thin_rights, *biases], nodes):
        return
    arguments = matmuls[0].x, weights, thin_lefts, thin_rights, biases, activation, is_gated
    _replace([*nodes, hidden], activated_matmul, arguments, matmuls[0].node)


def _replace_gradients(gradients: list[fx.Node], matmul: _Matmul, inputs: list[fx.Node], activation: str) -> None:
    # A forward pass's own product can look like one of the gradients.
    if _depends_on([matmul.node, *inputs], gradients):
        return
    joined = _joined(gradients)
    matrices = [_reshaped(x, value(matmul.node).shape, before=gradients[0]) for x in inputs]
    arguments = matmul.x, matmul.weight, matmul.thin_left, matmul.thin_right, matrices, activation, bool(joined)
    _replace([joined] if joined else gradients, activation_gradient_matmul, arguments, matmul.node)


def _depends_on(operands: Sequence[fx.Node | None], results: Sequence[fx.Node]) -> bool:
    """Returns whether a kernel would need one of its own results."""
    return not set(results).isdisjoint(ancestors(filter(None, operands)))


def _joined(gradients: list[fx.Node]) -> fx.Node | None:
    """Returns the node that puts a gated activation's two gradients side by side, if nothing else reads them."""
    users = set().union(*map(_users_after_reshapes, gradients))
    if len(gradients) != 2 or len(users) != 1:
        return None
    cat: Any = users.pop()
    if cat.target is not aten.cat.default or value(cat).shape != _doubled(gradients[0]):
        return None
    return cat if [_before_reshapes(part) for part in cat.args[0]] == gradients else None


def _replace(replaced: Sequence[fx.Node], fused_operator: Any, arguments: tuple, matmul: fx.Node) -> None:
    """Makes one call of `fused_operator` give the values of the `replaced` nodes, each as a matrix."""
    graph = matmul.graph
    matrices = [value(node).new_empty(len(value(matmul)), value(node).shape[-1]) for node in replaced]
    fused = call(fused_operator, *arguments, before=matmul, like=matrices)
    fused.meta[REDONE] = matmul.meta.get(REDONE, False)
    for index, node in enumerate(replaced):
        result = call(operator.getitem, fused, index, before=node, like=matrices[index])
        node.replace_all_uses_with(_reshaped(result, value(node).shape, before=node))
    sort_topologically(graph)
    for node in replaced:
        _erase_if_unused(node)


def _erase_if_unused(node: fx.Node) -> None:
    """Erases a node that nothing reads, and likewise those that it read. A graph's inputs and its effects stay."""
    is_there = node.op == "call_function" and node in node.graph.find_nodes(op=node.op, target=node.target)
    if is_there and not node.users:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            _erase_if_unused(operand)


def _as_matmul(node: fx.Node, least_size: int) -> _Matmul | None:
    """Returns the parts of a node that the kernel could compute, and that is worth it."""
    if not is_matmul(node):
        return None
    pairs, bias = operands_of(node)
    x, weight = pairs[-1]
    if not _suits_kernel(x, weight, bias, least_size):
        return None
    if len(pairs) == 1 and _inner(x) <= _LONGEST_INNER:
        return _Matmul(node, x, weight, None, None, bias)
    thin_left, thin_right = pairs[0]
    if len(pairs) == 2 and _is_thin(thin_left):
        return _Matmul(node, x, weight, thin_left, thin_right, bias)
    return None


def _suits_kernel(x: fx.Node, weight: fx.Node, bias: fx.Node | None, least_size: int) -> bool:
    inner, columns = value(weight).shape
    # addmm adds anything that broadcasts, such as a residual. The kernel adds one row.
    if bias and not (value(bias).shape == (columns,) and value(bias).is_contiguous()):
        return False
    is_large = len(value(x)) * columns >= least_size
    return is_large and value(x).itemsize == 2 and inner % 8 == 0 and columns % 8 == 0


def _is_thin(x: fx.Node) -> bool:
    return _inner(x) <= THIN and _inner(x) % 8 == 0


def _activation_of(node: fx.Node, suffix: str = "") -> str | None:
    """Returns the kernel's name for the activation that a node computes, or with "_backward" differentiates."""
    if name_of(node) == "silu" + suffix:
        return "silu"
    if name_of(node) == "gelu" + suffix and node.kwargs == {"approximate": "tanh"}:
        return "gelu"
    return None


def _is_product(node: fx.Node) -> bool:
    """Returns whether a node multiplies two tensors elementwise, with no broadcast and no cast."""
    factors = node.all_input_nodes
    return node.target is aten.mul.Tensor and len(factors) == 2 and all(_is_like(x, node) for x in factors)


def _products_of(factor: fx.Node) -> list[fx.Node]:
    return [user for user in factor.users if _is_product(user)]


def _other_factor(product: fx.Node, factor: fx.Node) -> fx.Node:
    first, second = product.all_input_nodes
    return second if first is factor else first


def _is_like(node: fx.Node, other: fx.Node) -> bool:
    return (value(node).shape, value(node).dtype) == (value(other).shape, value(other).dtype)


def _is_plain_matrix(node: fx.Node, like: fx.Node) -> bool:
    return _is_like(node, like) and value(node).is_contiguous()


def _is_reshape(node: fx.Node) -> bool:
    """Returns whether a node is a view that keeps the last dimension, and so the same matrix."""
    if node.target not in (aten.view.default, aten._unsafe_view.default, aten.reshape.default):
        return False
    return value(node).shape[-1:] == value(node.all_input_nodes[0]).shape[-1:]


def _before_reshapes(node: Any) -> fx.Node:
    while _is_reshape(node):
        node = node.args[0]
    return node


def _users_after_reshapes(node: fx.Node) -> set[fx.Node]:
    users = set()
    for user in node.users:
        users |= _users_after_reshapes(user) if _is_reshape(user) else {user}
    return users


def _reshaped(node: fx.Node, shape: Sequence[int], before: fx.Node) -> fx.Node:
    return call(aten.reshape.default, node, list(shape), before=before, like=value(node).reshape(shape))


def _doubled(node: fx.Node) -> tuple[int, ...]:
    *leading, width = value(node).shape
    return *leading, 2 * width


def _inner(x: fx.Node) -> int:
    return value(x).shape[1]
