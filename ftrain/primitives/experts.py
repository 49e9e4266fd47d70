"""A mixture of experts: each token goes through the feed-forward layers that a router chose for it."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Placement, Shard

from ftrain.core.errors import UserError
from ftrain.core.placements import PARTIAL, REPLICATED, placement_of
from ftrain.core.primitive import Primitive

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering


class LowRank(NamedTuple):
    """A stack of matrices with LoRA's factors, which acts as `weight + scale * b @ a`."""

    weight: Tensor
    a: Tensor
    b: Tensor
    scale: float


Stack = Tensor | LowRank


@Primitive
def experts(x: Tensor, choices: Tensor, gates: Tensor, gate: Stack, up: Stack, down: Stack) -> Tensor:
    """Adds up `gates` times `down(silu(gate(x)) * up(x))` over each token's chosen experts. No token is dropped.

    Args:
        x: [..., embed].
        choices: [..., per_token], the numbers of each token's experts, as from `ft.nn.route`.
        gates: [..., per_token], their weights.
        gate: [expert, mlp, embed].
        up: [expert, mlp, embed].
        down: [expert, embed, mlp].

    Returns:
        [..., embed], in the weights' dtype.

    Example:
        >>> x, stack = torch.ones(2, 5, 8), torch.ones(4, 3, 8)
        >>> routing = ft.nn.route(x, torch.randn(4, 8), per_token=2)
        >>> ft.nn.experts(x, routing.choices, routing.gates, stack, stack, stack.mT).shape
        torch.Size([2, 5, 8])
    """
    stacks = [w.weight + w.scale * w.b @ w.a if isinstance(w, LowRank) else w for w in (gate, up, down)]
    _check(x, choices, gates, *stacks)
    rows, choices, gates = (each.flatten(0, -2) for each in (x.to(stacks[0].dtype), choices, gates))
    total = torch.zeros_like(rows)
    for number, (first, second, third) in enumerate(zip(*stacks, strict=True)):
        token, pick = torch.where(choices == number)
        y = F.linear(F.silu(F.linear(rows[token], first)) * F.linear(rows[token], second), third)
        total = total.index_add(0, token, (y * gates[token, pick, None]).to(y.dtype))
    return total.view(x.shape)


@experts.rule("lower")
def _lower(low: "Lowering", x: Tensor, choices: Tensor, gates: Tensor, gate: Stack, up: Stack, down: Stack) -> Tensor:
    """Runs this rank's experts. tp splits the hidden units of each, as in a dense layer, and gives a partial sum."""
    tp, layers = low.tp, [list(each[:3]) if isinstance(each, LowRank) else [each] for each in (gate, up, down)]
    _check(x, choices, gates, *(layer[0] for layer in layers))
    is_shared_out = all(id(stack) in low.own_experts for layer in layers for stack in layer)
    is_split = placement_of(layers[1][0]) == Shard(1)

    def local(x: Tensor, hidden: int | None, defer: bool = False) -> Tensor:
        """`hidden` is the dimension of the hidden units, if `x` has one."""
        split: Placement = Shard(hidden) if is_split and hidden else REPLICATED
        return tp.local(x, split, PARTIAL if is_split and not hidden else split, defer)

    for given, layer, dims in zip((gate, up, down), layers, [(1, None, 1), (1, None, 1), (2, 2, None)], strict=True):
        own = [low.own_experts[id(stack)] for stack in layer] if is_shared_out else layer
        layer[:] = [local(stack, dim, defer=True) for stack, dim in zip(own, dims, strict=False)]
        if isinstance(given, LowRank):
            layer[2] = layer[2] * given.scale
    rows = (tp.shared(x) if is_split else local(x, None)).to(layers[0][0].dtype)
    rows, gates, choices = (t.flatten(0, -2) for t in (rows, local(gates, None), tp.unwrap(choices, REPLICATED)))
    y = low.backend.experts(
        rows, gates.float(), choices.long(), layers, low.context.ep if is_shared_out else None, low.is_compiled
    )
    return tp.placed(y.view(x.shape), PARTIAL if is_split else REPLICATED, x.shape)


def _check(x: Tensor, choices: Tensor, gates: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> None:
    fits = gate.ndim == 3 and gate.shape == up.shape and (down.shape[0], *down.shape[:0:-1]) == gate.shape
    if not fits or gate.shape[2] != x.shape[-1] or not choices.shape == gates.shape == (*x.shape[:-1], gates.shape[-1]):
        shapes = [list(each.shape) for each in (x, choices, gates, gate, up, down)]
        raise UserError(
            "experts() takes [..., embed], twice [..., per_token], twice [expert, mlp, embed], and "
            f"[expert, embed, mlp]. It was given {shapes}."
        )
