"""LoRA, as a transform of any model: each target W acts as W + (alpha / rank) B A, and only A and B train."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftrain import nn
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.param import Param, uniform
from ftrain.core.torch_internals import pytree
from ftrain.core.tree import Tree

ROOT, ALL = "lora", "all"


class Factors(NamedTuple):
    """The paths of a target's A and B."""

    a: str
    b: str


@dataclass(frozen=True)
class Lora:
    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    targets: tuple[str, ...] = ("q", "v")
    """Ends of paths, globs, or "all". Neighbours joined as "q+k+v" share their A, as in a fused projection."""

    def __post_init__(self) -> None:
        if self.rank < 1 or not self.alpha > 0 or not 0 <= self.dropout < 1 or not self.targets:
            raise UserError(f"{self} needs a rank and an alpha above 0, a dropout from 0 to below 1, and targets.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factors(self, params: Tree[Param]) -> dict[str, Factors]:
        """By the path of the target."""
        matrices = {
            path: param
            for path, param in tree.flatten(params).items()
            if len(param.shape) > 1 and not tree.matches(path, ["*bias", f"{ROOT}.*"])
        }
        found = {}
        for target in self.targets:
            first, *others = target.split("+")
            globs = ["*.[0-9]*.*"] if first == ALL else [first, f"*.{first}"]
            if not (paths := [path for path in matrices if tree.matches(path, globs)]):
                names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in matrices))
                raise UserError(f'The LoRA target {target!r} matches no matrix. Choose from: {names}; or "{ALL}".')
            for path in paths:
                for member in [path, *(path[: path.rfind(".") + 1] + name for name in others)]:
                    if member not in matrices or matrices[member].sides[1] != matrices[path].sides[1]:
                        raise UserError(f"The LoRA target {target!r} needs a matrix {member} with {path}'s inputs.")
                    found[member] = Factors(f"{ROOT}.{path}.a", f"{ROOT}.{member}.b")
        return {path: found[path] for path in matrices if path in found}

    def adapt(self, model: Model) -> Model:
        if not isinstance(model.params, Mapping) or ROOT in model.params:
            raise UserError(f"LoRA needs a model whose parameters are a dict with no {ROOT!r} in it yet.")
        factors, declared = self.factors(model.params), tree.flatten(model.params)
        added = {}
        for path, (a, b) in factors.items():
            outputs, inputs = declared[path].sides
            added[a] = Param(uniform(prod(inputs.values()) ** -0.5), rank=self.rank, **inputs)
            added[b] = Param(0.0, **outputs, rank=self.rank)
        params = {**model.params, **tree.nested(added)}
        paths = tree.map_with_path(lambda path, _: path, model.params)
        wrap = cache(self._wrapped)

        def adapted(piece: Piece) -> Piece:
            base = piece.select(paths)
            targets = {slot: factors[path] for slot, path in tree.flatten(base).items() if path in factors}
            reads = {"base": base, ROOT: [list(each) for each in targets.values()]}
            return Piece(wrap(piece.fn, tuple(targets)), reads, piece.cost) if targets else replace(piece, reads=base)

        heads = ["head*"] if getattr(model.config, "is_classifier", False) else []
        also = [] if list(model.trainable) == ["*"] else model.trainable
        return Model(params, [adapted(piece) for piece in model.pieces], model.config, [f"{ROOT}.*", *heads, *also])

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return weight + self.scale * torch.tensordot(b, a, 1)

    def _wrapped(self, fn: Callable[..., Tree], slots: Sequence[str]) -> Callable[..., Tree]:
        def adapted(p: Tree, x: Tree, batch: Tree, key: Tensor | None) -> Tree:
            weights = tree.flatten(p["base"])
            with _Adapting(self, {id(weights[slot]): pair for slot, pair in zip(slots, p[ROOT], strict=True)}, key):
                return fn(p["base"], x, batch, key)

        adapted.__name__ = Piece(fn).name
        return adapted


def lora(
    model: Model, rank: int = 8, alpha: float = 16.0, dropout: float = 0.0, targets: Sequence[str] = ("q", "v")
) -> Model:
    """`model`, frozen, with adapters under "lora" in its parameters. A classifier's head trains too."""
    return Lora(rank, alpha, dropout, tuple(targets)).adapt(model)


class _Adapting(TorchFunctionMode):
    """A linear layer takes the cheap way, through the rank. Any other use of a target gets the merged weight."""

    def __init__(self, settings: Lora, factors: Mapping[int, Sequence[Tensor]], key: Tensor | None) -> None:
        super().__init__()
        self.settings, self.factors, self.key = settings, factors, key

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (nn.linear, F.linear) and len(args) > 1 and id(args[1]) in self.factors:
            (a, b), inputs = self.factors[id(args[1])], kwargs.get("inputs", 1)
            if inputs == a.ndim - 1:
                name = f"{ROOT} {[id(each[0]) for each in self.factors.values()].index(id(a))}"
                x = nn.dropout(args[0], self.settings.dropout, self.key, name)
                return func(*args, **kwargs) + nn.linear(nn.linear(x, a, inputs=inputs) * self.settings.scale, b)
        if not any(id(each) in self.factors for each in pytree.tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        merged_args, merged_kwargs = pytree.tree_map(self._merged, (args, kwargs))
        result = func(*merged_args, **merged_kwargs)
        if self.settings.dropout and isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            raise UserError(
                "LoRA's dropout acts on the input of a linear layer, and a target is used otherwise. Set it to 0."
            )
        return result

    def _merged(self, x: Any) -> Any:
        return self.settings.merged(x, *self.factors[id(x)]) if id(x) in self.factors else x
