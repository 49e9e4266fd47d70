"""A model: declared parameters, and a chain of pure functions that ends in a loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ftrain.core import keys, tree
from ftrain.core.box import Box
from ftrain.core.errors import UserError
from ftrain.core.param import Param
from ftrain.core.tree import Tree

IGNORED = -100
"""The target that carries no loss."""


def step_seed(seed: int, step: int) -> int:
    """The value of the key from which all of a step's dropout derives."""
    return keys.seed_of(seed, "step", step)


@dataclass(frozen=True)
class Piece:
    """One link of the chain: `fn(params, x, batch, key) -> x`.

    `reads` is a path into the model's parameters, or a tree of paths; `params` has its structure.
    `x` is what the piece before returned (None for the first), and `key` holds one random key a row
    (None in evaluation).
    The last piece returns `(sum of losses, count)`, optionally with a dict of further sums.
    `cost` is the work per token that pipeline stages balance; by default, the parameters read.
    """

    fn: Callable[[Tree, Tree, Tree, Tensor | None], Tree]
    reads: Tree[str] = ""
    cost: float | None = None

    def select(self, params: Tree) -> Tree:
        try:
            return tree.map(lambda path: tree.subtree(params, path), self.reads)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"A piece reads {self.reads!r}, which is not in the model's params.") from error

    @property
    def name(self) -> str:
        return getattr(getattr(self.fn, "func", self.fn), "__name__", "piece")


@dataclass(frozen=True)
class Model:
    params: Tree[Param]
    pieces: Sequence[Piece]
    config: Any = None
    trainable: Sequence[str] = ("*",)

    @staticmethod
    def from_loss(params: Tree[Param], loss: Callable[[Tree, Tree], Tree]) -> "Model":
        """The chain of one, for a plain `loss(params, batch) -> (sum, count)`."""

        def whole_model(p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tree:
            return loss(p, batch)

        return Model(params, [Piece(whole_model)])

    def init(self, seed: int = 0) -> Tree[Tensor]:
        """All starting weights, whole, in one process. Any mesh starts from these same values."""

        def whole(path: str, param: Param) -> Tensor:
            tensor = torch.empty(param.shape)
            param.fill(tensor, Box.whole(param.shape), seed, path)
            return tensor

        return tree.map_with_path(whole, self.params)

    def apply(self, params: Tree, batch: Tree, *, seed: int = 0, step: int = 0, stop: int | None = None) -> Tree:
        """Runs the first `stop` pieces, or all, on whole tensors: the meaning that every layout keeps."""
        first = tree.leaves(batch)[0]
        rows = torch.arange(len(first), device=first.device)
        x, step_key = None, torch.tensor(step_seed(seed, step), device=first.device)
        # A state keeps its frozen weights in the dtype of the products, and the others wider.
        widest = reduce(torch.promote_types, {each.dtype for each in tree.leaves(params)} or {torch.float32})
        params = tree.map(lambda each: each.to(widest), params)
        for piece, key in zip(self.pieces[:stop], self.row_keys(step_key, rows), strict=False):
            x = piece.fn(piece.select(params), x, batch, key)
        return x

    def row_keys(self, step_key: Tensor, rows: Tensor) -> Tensor:
        """[piece, row] keys for the rows with these indices in the global batch."""
        pieces = torch.arange(len(self.pieces), device=rows.device)
        return keys.fold(keys.fold(step_key, pieces)[:, None], rows)
