"""What a piece may return beside its value: added losses, sums to report, and statistics for updates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Number

import torch
from torch import Tensor

from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.torch_internals import pytree
from ftrain.core.tree import Tree

STATISTICS = "statistics/"
"""The prefix of the terms that go to a parameter's update rule, and not into the metrics."""

_RESERVED = ("loss", "count", "grad_norm", "lr", "skipped", "skipped_in_a_row", "loss_scale", "steps_at_scale")


@dataclass(frozen=True)
class Result:
    """A piece's value, with sums over this microbatch's rows. ftrain adds those up over the whole batch.

    Pieces that use one name share one total. In a name, "{piece}" stands for the piece's own, so that "rms/{piece}"
    gives `rms/blocks.0`, `rms/blocks.1` and so on.

    Args:
        x: What the piece would otherwise return.
        losses: Scalars that are added to the loss before it is differentiated. Like the loss, each is divided by the
            batch's count. Each is reported under its own name, and stays out of `loss` and so of perplexity.
        sums: Tensors of any shape that are only reported, divided by the count.
        statistics: For each of the piece's parameters that has an update rule (`Param.updated_by`), a tensor or a
            dict of tensors. The key is the parameter itself, as in `{p["bias"]: counts}`.
    """

    x: Tree
    losses: Mapping[str, Tensor] = field(default_factory=dict)
    sums: Mapping[str, Tensor] = field(default_factory=dict)
    statistics: Mapping[Tensor, Tree[Tensor]] = field(default_factory=dict)

    @staticmethod
    def of(returned: Tree) -> "Result":
        """Wraps what a piece returned, unless it is a Result already."""
        return returned if isinstance(returned, Result) else Result(returned)

    def followed_by(self, later: "Result") -> "Result":
        """Returns `later`'s value, with the terms of both."""
        merged = (added(getattr(self, each), getattr(later, each)) for each in ("losses", "sums", "statistics"))
        return Result(later.x, *merged)


pytree.register_dataclass(Result)


@dataclass(frozen=True)
class Terms:
    """A piece's contributions to the batch's totals, as fp32 tensors by name."""

    values: dict[str, Tensor]
    losses: tuple[str, ...]
    """The names of the terms that are added to the loss, and so are differentiated."""


def added(first: Mapping, second: Mapping) -> dict:
    """Merges two dicts of trees, adding up the values whose key is in both."""
    return {**first, **{key: tree.map(torch.add, first[key], x) if key in first else x for key, x in second.items()}}


def is_loss(returned: Tree) -> bool:
    """Returns whether a last piece gave a loss, `(sum, count)` or `(sum, count, sums)`, rather than outputs."""
    return isinstance(returned, tuple | list) and len(returned) in (2, 3) and all(map(_is_scalar, returned[:2]))


def _is_scalar(x: object) -> bool:
    return isinstance(x, Number) or (isinstance(x, Tensor) and x.ndim == 0)


def split_result(
    piece: str, returned: Tree, is_last: bool, device: torch.device | str, label: Callable[[Tensor], str | None]
) -> tuple[Tree, Terms]:
    """Splits what a piece returned into the value that it passes on and its terms.

    `label` returns the name of a parameter that has an update rule, and None for any other tensor.
    """
    result, own = Result.of(returned), {}
    if is_last:
        if not is_loss(result.x):
            raise UserError(
                f"The loss ({piece}) must return two scalars, the sum of its losses and their count: "
                "`return losses.sum(), losses.numel()`. A mean could not be combined over ranks and microbatches. "
                "If it returns outputs, give the Model an objective."
            )
        total, count, *further = result.x
        own, result = {"loss": total, "count": count}, replace(result, x=None).followed_by(Result(None, {}, *further))
    for name in (*result.losses, *result.sums):
        if name in _RESERVED or name.startswith(STATISTICS) or (name in result.losses and name in result.sums):
            raise UserError(f"The piece {piece} reports {name!r}, a name that is already taken. Choose another.")
    for name, loss in result.losses.items():
        if not _is_scalar(loss):
            raise UserError(f"The piece {piece} adds the loss {name!r} of shape {list(loss.shape)}. Give its sum.")
    values = {**own, **result.losses, **result.sums}
    for weight, statistics in result.statistics.items():
        if (path := label(weight)) is None:
            raise UserError(
                f"The piece {piece} gives statistics for a tensor that is no parameter with an update rule. "
                "Declare it with Param(...).updated_by(rule), and use the parameter itself as the key."
            )
        named = tree.flatten(statistics).items()
        values |= {f"{STATISTICS}{path}{'/' * bool(leaf)}{leaf}": x for leaf, x in named}
    values = {name: x if isinstance(x, Tensor) else torch.full((), x, device=device) for name, x in values.items()}
    losses = (*["loss"] * is_last, *result.losses)
    return result.x, Terms({name: (x if name in losses else x.detach()).float() for name, x in values.items()}, losses)


def statistics_for(path: str, totals: Mapping[str, Tensor]) -> Tree[Tensor] | None:
    """Finds, among a batch's totals, the statistics of the parameter at `path`, as its pieces gave them."""
    name = f"{STATISTICS}{path}"
    parts = {each.removeprefix(f"{name}/"): x for each, x in totals.items() if each.startswith(f"{name}/")}
    return totals[name] if name in totals else tree.nested(parts) or None


def is_averaged(name: str) -> bool:
    """Returns whether the total called `name` is divided by the batch's count before it is reported."""
    return name != "count" and not name.startswith(STATISTICS)
