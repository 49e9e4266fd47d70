"""Tracing a function into pure operators, and cutting runnable graphs out of the trace."""

import gc
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ftrain.backends.operators import BLOCKING_COLLECTIVES
from ftrain.core.errors import UserError
from ftrain.core.nodes import CAUSE, EARLY, PREPARED, REDONE, USEFUL, ancestors, aten, call, noting, value
from ftrain.core.torch_internals import FakeTensorMode, collectives, mutates

Source = tuple[str, Any]
"""Where an argument is found when a graph runs: a group of tensors, and an index or key into it."""

Example = tuple[Sequence[int], torch.dtype] | tuple[Sequence[int], torch.dtype, torch.device]


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of local tensors. Graphs with equal signatures differ only in where `reads` point."""

    nodes: fx.Graph
    root: torch.nn.Module
    reads: tuple[Source, ...]

    @cached_property
    def module(self) -> fx.GraphModule:
        return fx.GraphModule(self.root, self.nodes)

    @cached_property
    def signature(self) -> Hashable:
        """A key that is equal for graphs that run the same operators on inputs of the same shapes and dtypes."""
        number = {node: index for index, node in enumerate(self.nodes.nodes)}

        def describe(node: fx.Node) -> Hashable:
            if node.op == "placeholder":
                return value(node).shape, value(node).stride(), value(node).dtype
            if node.op == "get_attr":
                return id(getattr(self.root, str(node.target)))
            return node.target, repr(fx.map_arg((node.args, node.kwargs), lambda n: f"%{number[n]}"))

        return tuple(map(describe, number))


@dataclass(frozen=True)
class Trace:
    """A traced function, with its input and output nodes, from which runnable graphs are extracted."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.module.graph.nodes)

    @cached_property
    def order(self) -> dict[fx.Node, int]:
        """The index of each node. The first `extract` fixes it, so all rewriting must come before that."""
        return {node: index for index, node in enumerate(self.nodes)}

    def extract(
        self,
        outputs: Sequence[fx.Node],
        source: Callable[[fx.Node], Source | None],
        effects: Sequence[fx.Node] = (),
        late: Container[fx.Node] = (),
    ) -> Graph:
        """Returns the graph that computes `outputs` and performs `effects`. Nodes with a `source` are its inputs.

        Nodes keep their order, except that the `late` ones wait until something needs them.
        """
        sources: dict[fx.Node, Source] = {}

        def is_input(node: fx.Node) -> bool:
            if found := source(node):
                sources[node] = found
            return found is not None

        needed = ancestors([*outputs, *effects], stop=is_input)
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in sources:
            copies[node] = graph.placeholder(f"{sources[node][0]}_{len(copies)}")
            copies[node].meta["val"] = value(node)

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                for argument in node.all_input_nodes:
                    copy(argument)
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta[REDONE] = node in late
            return copies[node]

        for node in sorted(needed, key=self.order.__getitem__):
            if node not in late:
                copy(node)
        graph.output([copy(node) for node in outputs])
        # Inductor keeps only torch's own collectives in order, and ranks' graphs may differ in their shapes.
        for earlier, later in pairwise(node for node in graph.nodes if node.target in BLOCKING_COLLECTIVES):
            if not isinstance(value(earlier), Tensor):
                earlier = call(getitem, earlier, 0, before=earlier.next, like=value(earlier)[0])
            later.update_kwarg("after", earlier)
        return Graph(graph, self.module, tuple(sources.values()))


def trace(
    name: str,
    fn: Callable[..., Sequence[Tensor]],
    examples: Sequence[Example],
    device: str,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    keep_mutation: bool = False,
    merge: bool = False,
) -> Trace:
    """Records `fn` on tensors that have shapes and no memory. `name` is what the user calls it.

    With `keep_mutation`, equal operators are merged only if `merge` says that none reads what is written.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        arguments = [torch.empty(tuple(each[0]), dtype=each[1], device=(*each, device)[2]) for each in examples]

    def record(function: Callable[..., Any]) -> fx.GraphModule:
        with without_collection():
            return make_fx(lambda flat: list(function(*flat)), decompositions, "fake")(arguments)

    module = record(fn)
    if not keep_mutation and any(mutates(node.target) for node in module.graph.nodes):
        module = record(torch.func.functionalize(lambda *flat, impure=module: _KeepingNotes(impure).run(list(flat))))
    _simplify(module.graph, merge=not keep_mutation or merge)
    nodes = list(module.graph.nodes)
    for node in nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and _draws(node):
            raise UserError(
                f"{name} draws from torch's random generator ({node.target}), so its result would depend "
                "on the mesh. Use ft.nn.dropout or ft.keys with the piece's key."
            )
    return Trace(module, [node for node in nodes if node.op == "placeholder"], _flat(nodes[-1].args))


class _KeepingNotes(fx.Interpreter):
    """Runs a traced graph for another trace, whose nodes get the notes of those that they come from."""

    def run_node(self, node: fx.Node) -> Any:
        with ExitStack() as notes:
            for key in node.meta.keys() & {CAUSE, USEFUL, PREPARED, EARLY}:
                notes.enter_context(noting(key, node.meta[key]))
            return super().run_node(node)


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses Python's garbage collector.

    Tracing and compiling make many lasting objects, which it would keep walking.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _flat(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, lambda node: found.append(node))
    return found


def _draws(node: fx.Node) -> bool:
    """Returns whether a node tagged as random draws anything. Attention kernels have the tag even with no dropout."""
    return "attention" not in str(node.target) or any(type(a) is float and a > 0 for a in node.args[3:6])


def _simplify(graph: fx.Graph, merge: bool) -> None:
    """Drops operators that do nothing in a pure graph, and computes each value once."""
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        idle_wait = node.target is collectives.wait_tensor.default and not _is_started(node.all_input_nodes[0])
        if idle_wait or node.target in (aten.detach.default, aten.alias.default):
            same = node.all_input_nodes[0]
        elif merge and "empty" not in str(node.target):
            same = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        else:
            continue
        if same is not node:
            node.replace_all_uses_with(same)
            graph.erase_node(node)


def is_collective(node: fx.Node) -> bool:
    return node.target in BLOCKING_COLLECTIVES or _is_started(node)


def arrives_by(node: fx.Node) -> fx.Node | None:
    """Returns the collective whose finished result is `node`, or None if there is none."""
    if node.target is collectives.wait_tensor.default:
        return node.all_input_nodes[0]
    return node if node.target in BLOCKING_COLLECTIVES else None


def group_of(collective: fx.Node) -> str:
    """Returns the name of a collective's process group."""
    return str(collective.args[-1])


def _is_started(node: fx.Node) -> bool:
    functional = getattr(node.target, "namespace", "") == collectives.name
    return functional and node.target is not collectives.wait_tensor.default
