"""LoRA, as a transform of any model: each target W acts as W + (alpha / rank) B A, and only A and B train."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain import nn
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import ADAPTERS, Model, Piece
from ftrain.core.outputs import PieceFunction, named_like
from ftrain.core.param import Param, Sides, uniform
from ftrain.core.primitive import Interpreter, Primitive
from ftrain.core.torch_internals import pytree
from ftrain.core.tree import Tree
from ftrain.primitives.experts import LowRank

ALL = "all"


class Factors(NamedTuple):
    """The paths of a target's A and B."""

    a: str
    b: str


@dataclass(frozen=True)
class Lora:
    """The settings of LoRA, which `ft.models.lora` describes."""

    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    targets: tuple[str, ...] = ("q", "v")
    """The matrices to adapt: ends of paths, globs, or "all". Siblings joined as "q+k+v" share one A, as if fused."""

    def __post_init__(self) -> None:
        if self.rank < 1 or not self.alpha > 0 or not 0 <= self.dropout < 1 or not self.targets:
            raise UserError(f"{self} needs a rank and an alpha above 0, a dropout from 0 to below 1, and targets.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factors(self, params: Tree[Param]) -> dict[str, Factors]:
        """Returns the paths of each target's factors, by the target's own path."""
        matrices = {
            path: param
            for path, param in tree.flatten(params).items()
            if len(param.shape) > 1 and not param.update and not tree.matches(path, ["*bias", f"{ADAPTERS}.*"])
        }
        found = {}
        for target in self.targets:
            first, *others = target.split("+")
            globs = ["*.[0-9]*.*"] if first == ALL else [first, f"*.{first}"]
            spared = ["*.router"] * (first == ALL)
            if not (paths := [p for p in matrices if tree.matches(p, globs) and not tree.matches(p, spared)]):
                names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in matrices))
                raise UserError(f'The LoRA target {target!r} matches no matrix. Choose from: {names}; or "{ALL}".')
            for path in paths:
                for member in [path, *(path[: path.rfind(".") + 1] + name for name in others)]:
                    if member not in matrices or _operand(matrices[member]) != _operand(matrices[path]):
                        raise UserError(f"The LoRA target {target!r} needs a matrix {member} with {path}'s inputs.")
                    found[member] = Factors(f"{ADAPTERS}.{path}.a", f"{ADAPTERS}.{member}.b")
        return {path: found[path] for path in matrices if path in found}

    def adapt(self, model: Model) -> "Adapted":
        """Returns `model` with factors added to its targets. Only those, a classifier's head and named paths train."""
        if not isinstance(model.params, Mapping) or ADAPTERS in model.params:
            raise UserError(f"LoRA needs a model whose parameters are a dict with no {ADAPTERS!r} in it yet.")
        factors, added = self.factors(model.params), {}
        for path, (a, b) in factors.items():
            stacked, outputs, inputs = map((param := model.declared[path]).sizes, param.sides)
            start = uniform(prod(inputs.values()) ** -0.5)
            added[a] = Param(start, **stacked, rank=self.rank, **inputs).maps(f"{' '.join(inputs)} -> rank")
            added[b] = Param(0.0, **stacked, **outputs, rank=self.rank).maps(f"rank -> {' '.join(outputs)}")
        wrappers: dict[Hashable, PieceFunction] = {}

        def adapted(piece: Piece) -> Piece:
            base = piece.select(model.paths)
            targets = {slot: path for slot, path in tree.flatten(base).items() if path in factors}
            sides = {slot: model.declared[path].sides for slot, path in targets.items()}
            fn = wrappers.setdefault((piece.kind, *sides.items()), self._wrapped(piece.fn, sides))
            reads = {"base": base, ADAPTERS: [list(factors[path]) for path in targets.values()]}
            return Piece(fn, reads, piece.cost) if targets else replace(piece, reads=base)

        heads = ["head*"] if getattr(model.config, "is_classifier", False) else []
        trainable = [f"{ADAPTERS}.*", *heads, *([] if list(model.trainable) == ["*"] else model.trainable)]
        params, pieces = {**model.params, **tree.nested(added)}, [adapted(piece) for piece in model.pieces]
        return Adapted(params, pieces, model.config, trainable, model.batch_axes, model.stop, lora=self, base=model)

    def merged(self, weight: Tensor, a: Tensor, b: Tensor, sides: Sides) -> Tensor:
        """Returns `weight + scale * B A`, the single weight that acts as `weight` with its factors does."""
        (stacked, outputs, inputs), rank = sides, weight.ndim
        change = torch.einsum(b, [*stacked, *outputs, rank], a, [*stacked, rank, *inputs], list(range(rank)))
        return weight + self.scale * change

    def _wrapped(self, fn: PieceFunction, sides: Mapping[str, Sides]) -> PieceFunction:
        def adapted(p: Tree, x: Tree, batch: Tree, key: Tensor | None) -> Tree:
            weights, slots = tree.flatten(p["base"]), zip(sides.items(), p[ADAPTERS], strict=True)
            with _Adapting(self, {id(weights[slot]): _Target(a, b, each) for (slot, each), (a, b) in slots}, key):
                return fn(p["base"], x, batch, key)

        return named_like(fn, adapted)


@dataclass(frozen=True, kw_only=True)
class Adapted(Model):
    """A model with LoRA factors, which remembers how to merge and export them."""

    lora: Lora
    base: Model


def usual_targets(config: object) -> tuple[str, ...]:
    """Returns the matrices that make a model's queries and values."""
    return getattr(config, "lora_targets", Lora.targets)


def lora(
    model: Model, rank: int = 8, alpha: float = 16.0, dropout: float = 0.0, targets: Sequence[str] | None = None
) -> Model:
    """Freezes a model, and adds low-rank factors to some of its matrices. A classifier's head trains too.

    Args:
        model: Any model whose parameters are a dict.
        rank: The inner size of the factors.
        alpha: Their product is scaled by `alpha / rank`.
        dropout: The rate of dropout on the factors' input.
        targets: Ends of paths, globs, or "all" for every matrix of the blocks but routers. The default is those that
            make queries and values.

    Returns:
        A model for the same batches, with the factors under "lora" in its parameters.

    Example:
        >>> ft.models.lora(ft.models.llama(width=64), rank=4).params["lora"]["blocks"]["0"]["attn"]["q"]["a"].shape
        (4, 64)
    """
    return Lora(rank, alpha, dropout, tuple(usual_targets(model.config) if targets is None else targets)).adapt(model)


def _operand(param: Param) -> dict[str, int]:
    """Returns the axes that a matrix's A factor depends on, the stacked ones and the inputs, with their sizes."""
    return param.sizes((*param.sides.stacked, *param.sides.inputs))


class _Target(NamedTuple):
    """The A and B factors of one adapted weight, and that weight's sides."""

    a: Tensor
    b: Tensor
    sides: Sides


class _Adapting(Interpreter):
    """The interpreter that applies LoRA in a piece. Linear layers add B(Ax); other uses get the merged weight."""

    def __init__(self, settings: Lora, targets: Mapping[int, _Target], key: Tensor | None) -> None:
        super().__init__()
        self.settings, self.targets, self.key = settings, targets, key

    def primitive(self, primitive: Primitive, arguments: Mapping[str, Any]) -> Any:
        is_linear = primitive is nn.linear and self._is_plain(arguments["weight"], arguments["inputs"])
        if is_linear:
            return primitive(**arguments) + self._change(arguments["x"], arguments["weight"])
        if primitive is nn.experts and not self.settings.dropout:
            arguments = {name: self._low_rank(x) for name, x in arguments.items()}
            return primitive(**arguments)
        return self._with_merged(primitive, (), arguments)

    def operator(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func is F.linear and len(args) > 1 and self._is_plain(args[1], 1):
            return func(*args, **kwargs) + self._change(args[0], args[1])
        return self._with_merged(func, args, kwargs)

    def _is_plain(self, weight: Tensor, inputs: int) -> bool:
        """Returns whether `weight` is a target whose declared inputs are the last dimensions, as in this product."""
        dims = tuple(range(weight.ndim))
        return id(weight) in self.targets and self.targets[id(weight)].sides == ((), dims[:-inputs], dims[-inputs:])

    def _change(self, x: Tensor, weight: Tensor) -> Tensor:
        a, b, sides = self.targets[id(weight)]
        name = f"{ADAPTERS} {[id(each.a) for each in self.targets.values()].index(id(a))}"
        x = nn.dropout(x, self.settings.dropout, self.key, name)
        return nn.linear(nn.linear(x, a, inputs=len(sides.inputs)) * self.settings.scale, b)

    def _with_merged(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not any(id(each) in self.targets for each in pytree.tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        merged_args, merged_kwargs = pytree.tree_map(self._merged, (args, kwargs))
        result = func(*merged_args, **merged_kwargs)
        if self.settings.dropout and isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            raise UserError(
                "LoRA's dropout acts on the input of a linear layer, and a target is used otherwise, as experts are. "
                "Set it to 0."
            )
        return result

    def _low_rank(self, x: Any) -> Any:
        if id(x) in self.targets and (target := self.targets[id(x)]).sides == ((0,), (1,), (2,)):
            return LowRank(x, target.a, target.b, self.settings.scale)
        return self._merged(x)

    def _merged(self, x: Any) -> Any:
        return self.settings.merged(x, *self.targets[id(x)]) if id(x) in self.targets else x
