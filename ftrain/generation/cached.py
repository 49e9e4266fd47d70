"""Decoding in one process, with a key-value cache. The model's own pieces run; only the primitives differ."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.backends import Backend, backend_for
from ftrain.backends.operators import operator
from ftrain.compiler.graph import Graph, Source, Trace, trace
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.nodes import value
from ftrain.core.tree import Tree
from ftrain.generation.sampling import Logits
from ftrain.runtime.graph_cache import Compiler, GraphCache

NO_LANGUAGE_MODEL = "Only a model with causal attention that ends in ft.nn.cross_entropy can generate text."

# Caches come in few sizes, so that compiled graphs are found again. What is never written takes no memory.
_LEAST_ROOM = 1024


def _attention_cached_(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, at: Tensor, window: int
) -> Tensor:
    """One token's attention. A group's queries stand where a row's would, so no key is repeated."""
    now = int(at)
    keys[:, :, now], values[:, :, now] = k[:, 0], v[:, 0]
    seen = slice(max(0, now + 1 - window) if window else 0, now + 1)
    grouped = q.reshape(1, k.shape[2], -1, q.shape[3])
    return F.scaled_dot_product_attention(grouped, keys[:, :, seen], values[:, :, seen]).reshape(*q.shape[:3], -1)


attention_cached_ = operator(
    _attention_cached_, lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]), mutates=["keys", "values"]
)


class _Decoding(TorchFunctionMode):
    """With no position, reads a whole prompt and makes the caches; with one, reads a token and uses them."""

    def __init__(self, backend: Backend, caches: list[Tensor], room: int, at: Tensor | None) -> None:
        super().__init__()
        self.backend, self.caches, self.room, self.at = backend, caches, room, at
        self.limit: int | None = None
        self.logits: Tensor | None = None
        self._unused = iter(caches)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: dict[Any, Any] = {
            nn.positions: self._positions,
            nn.attention: self._attention,
            nn.cross_entropy: self._head,
            nn.linear: self._linear,
        }
        return own.get(func, func)(*args, **(kwargs or {}))

    def _positions(self, x: Tensor, limit: int | None = None, documents: None = None) -> Tensor:
        self.limit = limit or self.limit
        return nn.positions(x, limit) + (0 if self.at is None else self.at)

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if not options.get("causal", True):
            raise UserError(NO_LANGUAGE_MODEL)
        if self.at is not None:
            return attention_cached_(
                q, k, v, next(self._unused), next(self._unused), self.at, options.get("window") or 0
            )
        for x in (k, v):
            self.caches.append(x.new_empty(1, x.shape[2], self.room, x.shape[3]))
            self.caches[-1][:, :, : x.shape[1]] = x.transpose(1, 2)
        return nn.attention(q, k, v, **options)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, inputs: int = 1) -> Tensor:
        if self.at is None:
            return nn.linear(x, weight, bias, inputs=inputs)
        return self.backend.row_linear(x, weight, bias, inputs)

    def _head(self, x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        self.logits = self._linear(x[:, -1], head)[0].float()
        return self.logits.new_zeros(()), self.logits.new_ones(())


class _Parts(NamedTuple):
    """A piece's work for one token, by how often it has to be done."""

    views: Graph
    """Of the weights alone: once."""
    tables: Graph
    """Of the token and its position alone, such as rotary's cosines: once for all equal pieces."""
    rest: Graph


_PieceStep = tuple[_Parts, dict[str, Sequence[Tensor]]]


class CachedDecoder:
    def __init__(self, model: Model, params: Tree[Tensor], compiler: Compiler | None = None) -> None:
        # A state keeps its frozen weights in the dtype of the products, and the others wider.
        narrowest = min((x.dtype for x in tree.leaves(params)), key=lambda dtype: dtype.itemsize)
        params = tree.map(lambda x: x.to(narrowest), params)
        self.pieces = [(piece, piece.select(params)) for piece in model.pieces]
        self.device = tree.leaves(params)[0].device
        self.backend, self._run = backend_for(self.device.type), GraphCache(compiler)
        self._graphs: dict[Hashable, _Parts] = {}

    @torch.no_grad()
    def __call__(self, prompt: Sequence[int], length: int) -> Logits:
        with self.backend.computing():
            logits, limit, steps = self._read(prompt, max(_LEAST_ROOM, 1 << (length - 1).bit_length()))
        for at in range(len(prompt), min(length, limit or length)):
            now = [torch.tensor([[(yield logits)]], device=self.device), torch.tensor(at)]
            x: Sequence[Tensor] = ()
            tables: dict[Graph, Sequence[Tensor]] = {}
            for parts, held in steps:
                if parts.tables not in tables:
                    tables[parts.tables] = self._run(parts.tables, {"now": now})
                x = self._run(parts.rest, {**held, "now": now, "tables": tables[parts.tables], "x": x})
            (logits,) = x
        yield logits

    def _read(self, prompt: Sequence[int], room: int) -> tuple[Tensor, int | None, list[_PieceStep]]:
        """The prompt's logits, the model's positions, and each piece's work for one more token."""
        tokens, x, limit, steps = torch.tensor([prompt], device=self.device), None, None, []
        one: Tree = None
        for piece, params in self.pieces:
            with _Decoding(self.backend, [], room, None) as mode:
                x = piece.fn(params, x, {"tokens": tokens, "targets": tokens}, None)
            limit = mode.limit or limit
            steps.append(self._step(piece, params, one, mode.caches))
            one = None if mode.logits is not None else tree.map(lambda y: y[:, :1], x)
        if mode.logits is None:
            raise UserError(NO_LANGUAGE_MODEL)
        return mode.logits, limit, steps

    def _step(self, piece: Piece, params: Tree, x: Tree, caches: list[Tensor]) -> _PieceStep:
        now = [torch.zeros((1, 1), dtype=torch.int64, device=self.device), torch.tensor(0)]
        held: dict[str, Any] = {"weights": tree.leaves(params), "caches": caches}
        groups = {**held, "now": now, "x": tree.leaves(x)}
        examples = [(each.shape, each.dtype, each.device) for each in tree.leaves(groups)]

        def one_token(*flat: Tensor) -> list[Tensor]:
            given = tree.refill(groups, flat)
            token, at = given["now"]
            with _Decoding(self.backend, given["caches"], 0, at) as mode:
                arguments = tree.refill(params, given["weights"]), tree.refill(x, given["x"])
                y = piece.fn(*arguments, {"tokens": token, "targets": token}, None)
            return tree.leaves(y if mode.logits is None else mode.logits)

        if (kind := (piece.fn, *examples)) not in self._graphs:
            traced = trace(
                f"The piece {piece.name}", one_token, examples, self.device.type, keep_mutation=True, merge=True
            )
            sources = ((name, index) for name, tensors in groups.items() for index in range(len(tensors)))
            self._graphs[kind] = _split(traced, dict(zip(traced.inputs, sources, strict=True)))
        parts = self._graphs[kind]
        return parts, {**held, "views": parts.views.module(*(held[name][index] for name, index in parts.views.reads))}


def _split(traced: Trace, sources: dict[fx.Node, Source]) -> _Parts:
    origins: dict[fx.Node, set[str]] = {}
    for node in traced.nodes:
        origins[node] = (
            {sources[node][0]} if node in sources else set().union(*map(origins.__getitem__, node.all_input_nodes))
        )
    found: dict[str, dict[fx.Node, int]] = {"views": {}, "tables": {}}

    def source(node: fx.Node) -> Source | None:
        if node in sources or not isinstance(value(node), Tensor):
            return sources.get(node)
        name = "tables" if origins[node] <= {"now"} else "views" if origins[node] == {"weights"} else None
        return (name, found[name].setdefault(node, len(found[name]))) if name else None

    rest = traced.extract(traced.outputs, source)
    views, tables = (traced.extract(list(nodes), sources.get) for nodes in found.values())
    return _Parts(views, tables, rest)
