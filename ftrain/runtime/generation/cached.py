"""Decoding in one process, with a key-value cache. The model's own pieces run; only the primitives differ."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.compiler.graph import Graph, trace
from ftrain.compiler.kernels.registry import operator
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.tree import Tree
from ftrain.runtime.generation.sampling import Logits
from ftrain.runtime.host import fastest_products
from ftrain.runtime.runner import Backend, Runner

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

    def __init__(self, caches: list[Tensor], room: int, at: Tensor | None) -> None:
        super().__init__()
        self.caches, self.room, self.at = caches, room, at
        self.limit: int | None = None
        self.logits: Tensor | None = None
        self._unused = iter(caches)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: dict[Any, Any] = {
            nn.positions: self._positions,
            nn.attention: self._attention,
            nn.cross_entropy: self._head,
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

    def _head(self, x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        self.logits = nn.linear(x[:, -1], head)[0].float()
        return self.logits.new_zeros(()), self.logits.new_ones(())


class CachedDecoder:
    def __init__(self, model: Model, params: Tree[Tensor], backend: Backend | None = None) -> None:
        self.pieces = [(piece, piece.select(params)) for piece in model.pieces]
        self.device = tree.leaves(params)[0].device
        self._run = Runner(backend)
        self._graphs: dict[Hashable, Graph] = {}

    @torch.no_grad()
    def __call__(self, prompt: Sequence[int], length: int) -> Logits:
        logits, limit, steps = self._read(prompt, max(_LEAST_ROOM, 1 << (length - 1).bit_length()))
        for at in range(len(prompt), min(length, limit or length)):
            now = [torch.tensor([[(yield logits)]], device=self.device), torch.tensor(at)]
            x: Sequence[Tensor] = ()
            with fastest_products():
                for run in steps:
                    x = run(now, x)
            (logits,) = x
        yield logits

    @fastest_products()
    def _read(self, prompt: Sequence[int], room: int) -> tuple[Tensor, int | None, list[Callable[..., Any]]]:
        """The prompt's logits, the model's positions, and each piece's work for one more token."""
        tokens, x, limit, steps = torch.tensor([prompt], device=self.device), None, None, []
        one: Tree = None
        for piece, params in self.pieces:
            with _Decoding([], room, None) as mode:
                x = piece.fn(params, x, {"tokens": tokens, "targets": tokens}, None)
            limit = mode.limit or limit
            steps.append(self._step(piece, params, one, mode.caches))
            one = None if mode.logits is not None else tree.map(lambda y: y[:, :1], x)
        if mode.logits is None:
            raise UserError(NO_LANGUAGE_MODEL)
        return mode.logits, limit, steps

    def _step(self, piece: Piece, params: Tree, x: Tree, caches: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
        now = [torch.zeros((1, 1), dtype=torch.int64, device=self.device), torch.tensor(0)]
        held = {"weights": tree.leaves(params), "caches": caches}
        groups = {**held, "now": now, "x": tree.leaves(x)}
        examples = [(each.shape, each.dtype, each.device) for each in tree.leaves(groups)]

        def one_token(*flat: Tensor) -> list[Tensor]:
            given = tree.refill(groups, flat)
            token, at = given["now"]
            with _Decoding(given["caches"], 0, at) as mode:
                arguments = tree.refill(params, given["weights"]), tree.refill(x, given["x"])
                y = piece.fn(*arguments, {"tokens": token, "targets": token}, None)
            return tree.leaves(y if mode.logits is None else mode.logits)

        if (kind := (piece.fn, *examples)) not in self._graphs:
            traced = trace(f"The piece {piece.name}", one_token, examples, self.device.type, keep_mutation=True)
            sources = dict(zip(traced.inputs, _sources(groups), strict=True))
            self._graphs[kind] = traced.extract(traced.outputs, sources.get)
        graph = self._graphs[kind]
        return lambda now, x: self._run(graph, {**held, "now": now, "x": x})


def _sources(groups: dict[str, list[Tensor]]) -> Iterator[tuple[str, int]]:
    return ((name, index) for name, tensors in groups.items() for index in range(len(tensors)))
