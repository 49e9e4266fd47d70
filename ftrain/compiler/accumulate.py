"""Rewrites of a traced backward pass that spare whole passes over weight-sized tensors."""

import operator
from typing import cast

import torch
from torch import fx

from ftrain.backends import Backend
from ftrain.backends.adding import add_rows_
from ftrain.backends.head import head_gradients, head_losses, head_pass_
from ftrain.core.nodes import ancestors, aten, call, is_view, producer, value


def add_in_place(backend: Backend, gradient: fx.Node, total: fx.Node, is_first: fx.Node | None) -> list[fx.Node]:
    """Inserts and returns nodes that add `gradient` to `total`. Where it can, the operator that makes it adds it.

    If that is a single matmul, it is given `is_first`, and then overwrites the total when that flag is set.
    """
    graph, origin = gradient.graph, _origin(gradient)
    if origin.target is aten.add.Tensor and not origin.kwargs and _same_shapes(gradient, *origin.args):
        terms = [term for term in origin.args if isinstance(term, fx.Node)]
        if all(value(term).is_contiguous() for term in terms):
            return [effect for term in terms for effect in add_in_place(backend, term, total, None)]
    made_by = producer(origin)
    with graph.inserting_after(gradient):
        accumulator = backend.accumulator_for(origin)
        if accumulator:
            return [graph.call_function(accumulator, (total, *origin.args, is_first))]
        if origin.target is aten.embedding_dense_backward.default and origin.args[3:] == (-1, False):
            if _same_shapes(gradient, origin):
                return [graph.call_function(add_rows_, (total, origin.args[1], origin.args[0]))]
        elif made_by.target is head_gradients and origin.args[1] == 2 and _sole_path(origin, gradient):
            # The node stays where it is, since its other results have their users.
            made_by.target, made_by.args = head_pass_, (*made_by.args[:-1], total)
            return [made_by]
        return [graph.call_function(aten.add_.Tensor, (total, gradient))]


def is_best_added(backend: Backend, gradient: fx.Node) -> bool:
    """Returns whether `gradient` should go into a total even if it is that total's only term.

    A 16-bit matmul then writes it in fp32, with no rounding and no cast. And Inductor would add an embedding table's
    rows with atomics, whose order differs from run to run, even on a CPU.
    """
    origin = _origin(gradient)
    if origin.target is aten.embedding_dense_backward.default:
        return True
    return value(origin).dtype != torch.float32 and backend.accumulator_for(origin) is not None


def unrounded(backend: Backend, gradient: fx.Node) -> fx.Node:
    """Returns a node that makes `gradient` directly in fp32 if it can, without autograd's rounding to 16 bits."""
    origin, like = _origin(gradient), value(gradient)
    if origin.target is aten.sum.dim_IntList and backend.fuses and len(origin.users) == 1:
        wide = call(origin.target, *origin.args, before=gradient, like=like.view(value(origin).shape))
        wide.kwargs = {"dtype": like.dtype}
        return call(aten.view.default, wide, list(like.shape), before=gradient, like=like)
    same = _same_shapes(gradient, origin) and value(origin).dtype == value(gradient).dtype
    return origin if same else gradient


def share_losses(graph: fx.Graph) -> None:
    """Makes the head's two passes one, wherever the gradient does not have to wait for the losses."""
    for backward in graph.find_nodes(op="call_function", target=head_gradients):
        for forward in graph.find_nodes(op="call_function", target=head_losses):
            if forward.args != backward.args[: len(forward.args)]:
                continue
            if forward not in ancestors([backward]):
                with graph.inserting_after(backward):
                    losses = graph.call_function(operator.getitem, (backward, 0))
                forward.replace_all_uses_with(losses, propagate_meta=True)
            elif backward.args[-2:] == (None, False):
                _scale_afterwards(forward, backward)


def _scale_afterwards(forward: fx.Node, backward: fx.Node) -> None:
    """Merges a frozen head's two passes: each row's gradient is made with its loss, and scaled afterwards."""
    x, valid, scales = (cast(fx.Node, backward.args[at]) for at in (0, 3, -3))
    ones = call(aten.mul.Tensor, valid, 1.0, before=forward, like=value(scales))
    both = call(head_gradients, *forward.args, ones, None, False, before=forward, like=value(backward))
    losses, dx = (call(operator.getitem, both, at, before=forward, like=value(backward)[at]) for at in (0, 1))
    forward.replace_all_uses_with(losses)
    column = call(aten.unsqueeze.default, scales, 1, before=backward, like=value(scales)[:, None])
    scaled = call(aten.mul.Tensor, dx, column, before=backward, like=value(x).float())
    narrowed = call(aten._to_copy.default, scaled, before=backward, like=value(dx))
    narrowed.kwargs = {"dtype": value(dx).dtype}
    for user in [user for user in backward.users if user.args[1] == 1]:
        user.replace_all_uses_with(narrowed)


def _origin(gradient: fx.Node) -> fx.Node:
    """Returns the earliest node that holds the same elements in the same order, looking through views and casts."""
    node = origin = gradient
    while (is_view(node) and producer(node) is node) or "to_copy" in str(node.target):
        node = node.all_input_nodes[0]
        if value(node).numel() != value(gradient).numel():
            break
        if value(node).is_contiguous():
            origin = node
    return origin


def _sole_path(origin: fx.Node, gradient: fx.Node) -> bool:
    between = ancestors([gradient], stop=lambda node: node is origin)
    return _same_shapes(origin, gradient) and all(len(node.users) == 1 for node in between)


def _same_shapes(*nodes: object) -> bool:
    distinct = [node for node in nodes if isinstance(node, fx.Node)]
    return len(distinct) == len(nodes) and len({value(node).shape for node in distinct}) == 1
