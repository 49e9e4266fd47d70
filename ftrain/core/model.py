"""A model: declared parameters, and a chain of pure functions that ends in a loss."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ftrain.core import keys, tree
from ftrain.core.box import Box
from ftrain.core.errors import UserError
from ftrain.core.outputs import Objective, PieceFunction, name_of_function, scored
from ftrain.core.param import Param
from ftrain.core.result import Terms, added, split_result
from ftrain.core.tree import Tree

IGNORED = -100
"""The target id that marks a token as carrying no loss."""
ADAPTERS = "lora"
"""The branch of a model's parameters that holds its LoRA factors."""


def step_seed(seed: int, step: int) -> int:
    """Returns the value of the key from which all of a step's dropout derives."""
    return keys.seed_of(seed, "step", step)


@dataclass(frozen=True)
class Piece:
    """One link of a model's chain. A pipeline is cut between pieces, and equal pieces are compiled once.

    Args:
        fn: `fn(p, x, batch, key)`. `p` has the parameters that `reads` names, `x` is the tree of tensors that the
            piece before returned (None for the first), and `key` is [batch], one random key a row (None in
            evaluation). It returns the next `x`, or a `Result` that holds it.
        reads: A path into the model's parameters, such as "blocks.3", or a tree of paths, whose structure `p` then
            has. Two pieces that read one path are tied.
        cost: The work for each token, which pipeline stages balance. By default it is the parameters read.
    """

    fn: PieceFunction
    reads: Tree[str] = ""
    cost: float | None = None

    def select(self, params: Tree) -> Tree:
        """Returns the part of the model's parameters that this piece reads."""
        try:
            return tree.map(lambda path: tree.subtree(params, path), self.reads)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"A piece reads {self.reads!r}, which is not in the model's params.") from error

    @property
    def name(self) -> str:
        return name_of_function(self.fn)

    @property
    def kind(self) -> Hashable:
        """A value that is equal for pieces that run the same code, such as two partials with equal arguments."""
        if isinstance(fn := self.fn, partial):
            with suppress(TypeError):
                hash(kind := (fn.func, *fn.keywords, *((type(x), x) for x in (*fn.args, *fn.keywords.values()))))
                return kind
        return fn


@dataclass(frozen=True)
class Model:
    """A tree of parameters and a chain of pieces, written as if no tensor were sharded.

    Args:
        params: A tree of dicts and lists whose leaves are `Param`s.
        pieces: The chain. With an `objective`, the last piece returns the model's outputs. Without one it returns
            `(sum of losses, count)`, optionally with a dict of further sums.
        config: The settings that a shipped model was built from.
        trainable: Globs of the paths that training changes.
        batch_axes: The axes of those of a batch's tensors whose dimension 1 is not the sequence, by path, such as
            `{"audio": "batch mel seq", "label": "batch _"}`. cp splits the one named "seq".
        stop: The ids that end a text, at which `ft.sample` stops by default.
        objective: `objective(outputs, batch)`, which returns what a last piece without one does.
            `dataclasses.replace(model, objective=other)` trains the same outputs by another loss.

    Example:
        >>> def predict(p, x, batch, key):
        ...     return ft.nn.linear(batch["x"], p)
        >>> def squared_error(outputs, batch):
        ...     return (outputs - batch["y"]).square().sum(), len(outputs)
        >>> model = ft.Model({"w": ft.Param(1.0, out=1, embed=3)}, [ft.Piece(predict, "w")], objective=squared_error)
        >>> total, count = model.apply(model.init(), {"x": torch.ones(2, 3), "y": torch.zeros(2, 1)})
        >>> float(total / count)
        9.0
    """

    params: Tree[Param]
    pieces: Sequence[Piece]
    config: Any = None
    trainable: Sequence[str] = ("*",)
    batch_axes: Mapping[str, str] = field(default_factory=dict)
    stop: Collection[int] = ()
    objective: InitVar[Objective | None] = None

    def __post_init__(self, objective: Objective | None) -> None:
        if objective is not None:
            *body, last = self.pieces
            object.__setattr__(self, "pieces", [*body, replace(last, fn=scored(last.fn, objective))])

    @staticmethod
    def from_loss(params: Tree[Param], loss: Callable[[Tree, Tree], Tree]) -> "Model":
        """Makes a model of one piece from a plain loss function.

        Args:
            params: A tree of dicts and lists whose leaves are `Param`s.
            loss: `loss(params, batch)` returns a sum of losses and their count.

        Returns:
            A Model. Having one piece, it cannot be split into pipeline stages.
        """

        def whole_model(p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tree:
            return loss(p, batch)

        return Model(params, [Piece(whole_model)])

    def init(self, seed: int = 0) -> Tree[Tensor]:
        """Makes all starting weights, unsharded, in one process. Any mesh starts from these same values.

        Args:
            seed: The run's seed.

        Returns:
            A tree like `params`, with a tensor of its declared shape in place of each `Param`.
        """

        def whole(path: str, param: Param) -> Tensor:
            tensor = torch.empty(param.shape)
            param.fill(tensor, Box.whole(param.shape), seed, path)
            return tensor

        return tree.map_with_path(whole, self.params)

    def apply(self, params: Tree, batch: Tree, *, seed: int = 0, step: int = 0, stop: int | None = None) -> Tree:
        """Runs the chain on unsharded tensors with plain autograd. Every layout must give this same result.

        Args:
            params: Unsharded tensors, as from `init` or `ft.whole`.
            batch: A tree of tensors whose first dimension is the rows.
            seed: The run's seed, which with `step` decides the dropout.
            step: The number of steps already taken.
            stop: Runs only so many pieces, and returns what the last of them passes on.

        Returns:
            `(sum, count)`, and if the pieces give any other terms, a dict of those. The sum includes added losses.
        """
        first = tree.leaves(batch)[0]
        rows = torch.arange(len(first), device=first.device)
        x, step_key = None, torch.tensor(step_seed(seed, step), device=first.device)
        # A state may store frozen weights in a narrower dtype than the trained ones.
        widest = reduce(torch.promote_types, {each.dtype for each in tree.leaves(params)} or {torch.float32})
        params = tree.map(lambda each: each.to(widest), params)
        totals: dict[str, Tensor] = {}
        losses: list[Tensor] = []
        for number, key in enumerate(self.row_keys(step_key, rows)[:stop]):
            x, terms = self.call(number, self.pieces[number].select(params), x, batch, key)
            totals, losses = added(totals, terms.values), [*losses, *(terms.values[name] for name in terms.losses)]
        if "count" not in totals:
            return x
        total, count, _ = sum(losses), totals.pop("count"), totals.pop("loss")
        return (total, count, totals) if totals else (total, count)

    def call(
        self, piece: int, p: Tree, x: Tree, batch: Tree, key: Tensor | None, ends_in_loss: bool = True
    ) -> tuple[Tree, Terms]:
        """Runs one piece on unsharded tensors, and returns what it passes on and its terms under their full names."""
        own, device = self.pieces[piece], tree.leaves(batch)[0].device
        paths = dict(zip(map(id, tree.leaves(p)), tree.leaves(own.select(self.paths)), strict=True))

        def label(weight: Tensor) -> str | None:
            return path if (path := paths.get(id(weight))) and self.declared[path].update else None

        is_last = ends_in_loss and piece == len(self.pieces) - 1
        x, terms = split_result(own.name, own.fn(p, x, batch, key), is_last, device, label)
        values = {self.term_name(piece, name): each for name, each in terms.values.items()}
        return x, Terms(values, tuple(self.term_name(piece, name) for name in terms.losses))

    def row_keys(self, step_key: Tensor, rows: Tensor) -> Tensor:
        """Returns [piece, row] keys for the rows with these indices in the global batch."""
        pieces = torch.arange(len(self.pieces), device=rows.device)
        return keys.fold(keys.fold(step_key, pieces)[:, None], rows)

    @cached_property
    def declared(self) -> dict[str, Param]:
        """The `Param` of each parameter, by its path."""
        return tree.flatten(self.params)

    @cached_property
    def paths(self) -> Tree[str]:
        """The tree of parameters, with each one's path in its place."""
        return tree.map_with_path(lambda path, _: path, self.params)

    @cached_property
    def reads(self) -> tuple[tuple[str, ...], ...]:
        """For each piece, the paths of the parameters that it reads, each once."""
        return tuple(tuple(dict.fromkeys(tree.leaves(piece.select(self.paths)))) for piece in self.pieces)

    def piece_name(self, piece: int) -> str:
        """Returns the path under which a piece's parameters are, such as "blocks.3", or else its function's name."""
        paths = [path.split(".") for path in self.reads[piece] if not path.startswith(f"{ADAPTERS}.")]
        shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        return ".".join(names[0] for names in shared) or self.pieces[piece].name

    def term_name(self, piece: int, name: str) -> str:
        """Returns a term's full name, with "{piece}" and any "{2}" filled in for this piece.

        Equal pieces share one trace, in which "{2}" stands for the third path that the piece reads.
        """

        def filled(found: re.Match[str]) -> str:
            return self.piece_name(piece) if found[1] == "piece" else self.reads[piece][int(found[1])]

        return re.sub(r"\{(piece|\d+)\}", filled, name)

    def sequence_dims(self, batch: Tree) -> list[int | None]:
        """Returns, for each of a batch's tensors, the dimension that is the sequence, if it has one."""
        dims: list[int | None] = []
        for path, x in tree.flatten(batch).items():
            if path not in self.batch_axes:
                dims.append(1 if len(x.shape) > 1 else None)
                continue
            axes = self.batch_axes[path].split()
            if len(axes) != len(x.shape) or axes[0] != "batch":
                raise UserError(
                    f"batch_axes gives {self.batch_axes[path]!r} for {path}, which has {len(x.shape)} dimensions. "
                    'Name each of them, and begin with "batch".'
                )
            dims.append(axes.index("seq") if "seq" in axes else None)
        return dims
