"""Reading and annotating the nodes of a traced graph."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

aten = torch.ops.aten

# The keys of our notes in a node's `meta`.
CAUSE = "cause"
"""Says why a collective is there."""
REDONE = "redone"
"""Marks a node that a backward graph recomputes."""
USEFUL = "useful"
"""Gives the share of a matmul that no mask hides."""
PREPARED = "prepared"
"""Marks a function of weights that is kept while they are gathered."""
EARLY = "early"
"""Marks an operand of a backward matmul that the forward pass can make for less, and keep in place of its source."""

_FUSED_IN = ("_to_copy", "clone", "cat", "slice_backward", "select_backward", "constant_pad_nd", "embedding", "expand")


def because(cause: str) -> AbstractContextManager[None]:
    """Returns a context that records `cause` as the reason for any collective that is traced inside it."""
    return noting(CAUSE, cause)


@contextmanager
def noting(key: str, note: object) -> Iterator[None]:
    """Sets `meta[key]` to `note` on each node that is traced inside the block, unless it is already set."""
    mode: Any = get_proxy_mode()
    before = next(iter(reversed(mode.tracer.graph.nodes)), None) if mode else None
    yield
    for node in takewhile(lambda node: node is not before, reversed(mode.tracer.graph.nodes)) if mode else ():
        node.meta.setdefault(key, note)


def ancestors(roots: Iterable[fx.Node], stop: Callable[[fx.Node], bool] = lambda _: False) -> list[fx.Node]:
    """Returns `roots` and all nodes that they are computed from, not looking past those where `stop` holds."""
    found: dict[fx.Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node not in found:
            found[node] = None
            if not stop(node):
                stack += node.all_input_nodes[::-1]
    return list(found)


def value(node: fx.Node) -> Any:
    """Returns the fake tensor (or tuple of them) that has the shape and dtype of a node's result."""
    return node.meta.get("val")


def producer(node: fx.Node) -> fx.Node:
    """Returns the call that makes `node`: the node itself, or the call from whose several results it picks one."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_view(node: fx.Node) -> bool:
    target = producer(node).target
    return getattr(target, "is_view", False) or "unsafe_view" in str(target)


def base(node: fx.Node) -> fx.Node:
    """Returns the node whose memory `node` is a view of, or else `node` itself."""
    while is_view(node):
        node = producer(node).all_input_nodes[0]
    return node


def name_of(node: fx.Node) -> str:
    """Returns the name of a node's operator without its overload, such as "mm"."""
    return getattr(node.target, "__name__", "").partition(".")[0]


def is_elementwise(node: fx.Node) -> bool:
    """Returns whether a node is pointwise, or a cast, copy or lookup that Inductor fuses into such loops."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or name_of(node) in _FUSED_IN


def call(target: Any, *arguments: Any, before: fx.Node, like: Any) -> fx.Node:
    """Inserts a call ahead of `before`, and returns its node. `like` has the shape and dtype of its result."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["val"] = like
    return node


def sort_topologically(graph: fx.Graph) -> None:
    """Moves each node that a rewrite has left ahead of one of its inputs to just after the last of them."""
    done: set[fx.Node] = set()
    waiting: list[fx.Node] = []
    for node in list(graph.nodes):
        if not done.issuperset(node.all_input_nodes):
            waiting.append(node)
            continue
        done.add(last := node)
        for each in list(waiting):
            if done.issuperset(each.all_input_nodes):
                waiting.remove(each)
                last.append(each)
                done.add(last := each)
    assert not waiting, f"A rewrite has made {waiting[0]} depend on itself."
