"""Calls graphs, through torch.compile or as they are. Equal graphs are compiled once."""

import logging
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from ftrain.compiler.graph import Graph, without_collection
from ftrain.core.errors import unknown
from ftrain.core.torch_internals import backend_named
from ftrain.plan.plan import Plan

Compiler = str | Callable[..., Any]
"""A backend of torch.compile, or its name."""
Environment = Mapping[str, Any]
Options = Mapping[str, Any]
Seen = tuple[Callable[..., Any], Sequence[Tensor], Sequence[Tensor]]
"""The function that a backend compiled, with the arguments and results of its last call."""


def check_compiler(compile: bool | Compiler) -> None:
    """Raises if `compile` is a name that torch.compile has no backend for."""
    if isinstance(compile, str) and compile not in (known := torch.compiler.list_backends(())):
        raise unknown("torch.compile backend", compile, known)


def choose_compiler(compile: bool | Compiler, plan: Plan) -> Compiler | None:
    """Returns the torch.compile backend for a user's `compile` setting, or None to run eagerly."""
    check_compiler(compile)
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        return None
    compiler = "inductor" if compile is True else compile or None
    obstacle = plan.backend.obstacle_to_compiling(plan.precision) if compiler == "inductor" else None
    if obstacle:
        logging.getLogger("ftrain").warning(obstacle)
        return None
    return compiler


class GraphCache:
    """A runner of graphs, which compiles each distinct one at its first call."""

    def __init__(self, compiler: Compiler | None) -> None:
        self.compiler = compiler
        self._made = False
        # The references are weak, so that compiled code is freed with the last graph that uses it.
        self._by_graph: WeakKeyDictionary[Graph, Callable[..., Sequence[Tensor]]] = WeakKeyDictionary()
        self._by_signature: WeakValueDictionary[Hashable, Callable[..., Sequence[Tensor]]] = WeakValueDictionary()

    def __call__(self, graph: Graph, environment: Environment, options: Options | None = None) -> Sequence[Tensor]:
        """Runs `graph` on the tensors that it reads from `environment`. Inductor compiles it with `options`."""
        if (compiled := self._by_graph.get(graph)) is None:
            if (compiled := self._by_signature.get(graph.signature)) is None:
                compiled = self._by_signature[graph.signature] = self._compile(graph, options)
                self._made = True
            self._by_graph[graph] = compiled
        return compiled(*[environment[group][name] for group, name in graph.reads])

    def eagerly(self, graph: Graph, environment: Environment) -> Sequence[Tensor]:
        return graph.module.forward(*[environment[group][name] for group, name in graph.reads])

    def take_made_flag(self) -> bool:
        """Returns whether any graph has run for the first time since the last call of this method."""
        made, self._made = self._made, False
        return made

    def _compile(self, graph: Graph, options: Options | None) -> Callable[..., Sequence[Tensor]]:
        if not self.compiler or not any(node.op == "call_function" for node in graph.nodes.nodes):
            return graph.module.forward
        backend = backend_named(self.compiler) if isinstance(self.compiler, str) else self.compiler
        if options and self.compiler == "inductor":
            backend = partial(backend, config_patches=dict(options))
        # Each graph's forward is a code object of its own, so Dynamo's recompile limit is never near.
        return _Compiled(graph.module.forward, backend)


class _Compiled:
    """A compiled graph. Its first call goes through torch.compile, and later ones straight to the backend's result.

    Dynamo's guards cost a small model a tenth of its step, and a signature already fixes what they check.
    """

    def __init__(self, forward: Callable[..., Sequence[Tensor]], backend: Callable[..., Any]) -> None:
        self._seen: list[Seen] = []
        # Dynamo never frees a backend, so this one must hold no reference to the graph.
        watching = partial(_watch, backend, self._seen)
        self._guarded = torch.compile(forward, fullgraph=True, dynamic=False, backend=watching)
        self._direct: tuple[Callable[..., Any], list[int], list[int]] | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        # Dynamo merges a tensor that is given twice, so such a call needs a graph of its own.
        distinct = len(set(map(id, arguments))) == len(arguments)
        if self._direct and distinct:
            compiled, inputs, outputs = self._direct
            values = [*arguments, *compiled(*[arguments[index] for index in inputs])]
            return [values[index] for index in outputs]
        with without_collection():
            results = self._guarded(*arguments)
        if self._seen:
            compiled, given, made = self._seen.pop()
            index = {id(x): number for number, x in reversed(list(enumerate([*arguments, *made])))}
            if distinct and all(id(x) in index for x in (*given, *results)):
                self._direct = compiled, [index[id(x)] for x in given], [index[id(x)] for x in results]
        return results


def _watch(
    backend: Callable[..., Any], seen: list[Seen], module: torch.fx.GraphModule, examples: Sequence[Tensor]
) -> Callable[..., Any]:
    compiled = backend(module, examples)

    def watched(*given: Tensor) -> Any:
        seen[:] = [(compiled, given, made := compiled(*given))]
        return made

    return watched
