"""Calls graphs, through torch.compile or as they are. Equal graphs are compiled once."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ftrain.compiler.graph import Graph
from ftrain.core.errors import unknown
from ftrain.core.torch_internals import has_cpp_compiler

Backend = str | Callable[..., Any]
Environment = Mapping[str, Any]

_INDUCTOR = {"size_asserts": False, "alignment_asserts": False}


def check_backend(compile: bool | Backend) -> None:
    if isinstance(compile, str) and compile not in (known := torch.compiler.list_backends(())):
        raise unknown("torch.compile backend", compile, known)


def choose_backend(compile: bool | Backend, device: str) -> Backend | None:
    """None runs eagerly."""
    check_backend(compile)
    backend = "inductor" if compile is True else compile or None
    if backend == "inductor" and device == "cpu" and not has_cpp_compiler():
        logging.getLogger("ftrain").warning(
            "No C++ compiler was found, so ftrain trains eagerly, which is slower. Install g++ to compile."
        )
        return None
    return backend


class Runner:
    def __init__(self, backend: Backend | None) -> None:
        self.backend = backend
        self._by_signature: dict[Hashable, Callable[..., Sequence[Tensor]]] = {}
        self._by_graph: dict[Graph, Callable[..., Sequence[Tensor]]] = {}

    def __call__(self, graph: Graph, environment: Environment) -> Sequence[Tensor]:
        if graph not in self._by_graph:
            if graph.signature not in self._by_signature:
                self._by_signature[graph.signature] = self._compile(graph)
            self._by_graph[graph] = self._by_signature[graph.signature]
        return self._by_graph[graph](*[environment[group][name] for group, name in graph.reads])

    def _compile(self, graph: Graph) -> Callable[..., Sequence[Tensor]]:
        # Each graph's forward is a code object of its own, so Dynamo's recompile limit is never near.
        forward = graph.module.forward
        if self.backend is None:
            return forward
        options: Any = _INDUCTOR if self.backend == "inductor" else None
        return torch.compile(forward, fullgraph=True, dynamic=False, backend=self.backend, options=options)
