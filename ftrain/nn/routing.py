"""A router for `ft.nn.experts`, and two ways to balance it that no mesh can change."""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ftrain.core.errors import UserError, unknown
from ftrain.core.param import Param
from ftrain.core.placements import REPLICATED
from ftrain.core.primitive import crossing_positions
from ftrain.primitives.constrain import constrain
from ftrain.primitives.linear import linear

Score = Literal["softmax", "sigmoid"]


class Routing(NamedTuple):
    """A router's decisions."""

    choices: Tensor
    """[..., per_token]: the numbers of each token's experts."""
    gates: Tensor
    """[..., per_token]: their weights, in fp32."""
    shares: Tensor
    """[..., expert]: each token's scores, scaled to add up to 1."""


class Balance(NamedTuple):
    """How evenly tokens were routed, as sums for an `ft.Result`."""

    loss: Tensor
    """A scalar, whose mean over the batch's count is 1 if every row is spread evenly."""
    load: Tensor
    """[expert], whose mean over the batch's count is each expert's load as a multiple of an even one."""
    tokens: Tensor
    """[expert]: how many tokens each got, which is the statistic of a `balancing_bias`."""


def route(
    x: Tensor,
    router: Tensor,
    per_token: int,
    *,
    score: Score = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    groups_per_token: int = 1,
    normalize: bool = True,
) -> Routing:
    """Chooses each token's experts by their scores, which are computed in fp32 from that token alone.

    Args:
        x: [..., embed].
        router: [expert, embed].
        per_token: How many experts each token gets.
        score: "softmax" or "sigmoid".
        bias: [expert], which is added for the choice and not to the gates. See `balancing_bias`.
        groups: The experts form this many groups, each rated by the sum of its best two scores.
        groups_per_token: A token's experts come from this many of the best groups.
        normalize: Whether a token's gates are scaled to add up to 1.

    Returns:
        A Routing.
    """
    check_routing(len(router), per_token, score, groups, groups_per_token)
    logits = constrain(linear(x.float(), router.float()), "_ " * x.ndim)
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    rated = scores.detach() if bias is None else scores.detach() + bias
    if groups > 1:
        grouped = rated.unflatten(-1, (groups, -1))
        best = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1).topk(groups_per_token).indices
        rated = torch.where(_marks(best, groups)[..., None], grouped, -torch.inf).flatten(-2)
    choices = rated.topk(per_token, sorted=False).indices
    gates = scores.gather(-1, choices)
    return Routing(choices, _shares(gates) if normalize else gates, scores if score == "softmax" else _shares(scores))


def check_routing(experts: int, per_token: int, score: str, groups: int, groups_per_token: int) -> None:
    """Raises if a router cannot choose so many experts from so many groups."""
    if score not in ("softmax", "sigmoid"):
        raise unknown("score for a router", score, ("softmax", "sigmoid"))
    if experts % groups or not 1 <= groups_per_token <= groups:
        raise UserError(f"A token cannot use {groups_per_token} of {groups} equal groups of {experts} experts.")
    if not 1 <= per_token <= (most := experts // groups * groups_per_token):
        raise UserError(
            f"A token is to get {per_token} experts, and {groups_per_token} of {groups} groups offer it {most}. "
            f"Give 1 to {most} as experts_per_token, or more experts."
        )


def balance(routing: Routing, counted: Tensor | None = None, real: Tensor | None = None) -> Balance:
    """Measures the balance of each row by itself, so that it does not depend on which rows share a microbatch.

    Args:
        routing: For [batch, seq] tokens.
        counted: [batch, seq], true for each unit of the batch's count, such as a target. Those weight the rows.
        real: [batch, seq], false for padding, which is left out.

    Returns:
        A Balance. Its loss is that of DeepSeek-V3 (arXiv 2412.19437, equation 17).
    """
    experts, per_token = routing.shares.shape[-1], routing.choices.shape[-1]
    every = torch.ones_like(routing.choices[..., :1], dtype=torch.float32)
    counted, real = (every if mask is None else every * mask[..., None] for mask in (counted, real))
    chosen = _marks(routing.choices, experts) * real
    totals = _row_totals(torch.cat([chosen, counted, real], -1))[:, :1]
    tokens, weight, length = totals.split([experts, 1, 1], -1)
    scale = weight / length.clamp(min=1) * (experts / per_token)
    loss = ((routing.shares * real).sum(1, keepdim=True) * tokens * scale / length.clamp(min=1)).sum()
    own = chosen.sum(1, keepdim=True)
    return Balance(loss, (own * scale).sum((0, 1)), own.sum((0, 1)))


def balancing_bias(experts: int, rate: float = 1e-3) -> Param:
    """Declares a router's bias, which follows the whole batch's counts without a gradient (arXiv 2408.15664).

    Args:
        experts: The number of experts.
        rate: After each step, an expert's bias rises by this if it got fewer tokens than the mean, and falls if more.

    Returns:
        A Param for `route`'s `bias`. Give it `Balance.tokens` as its statistics.
    """
    return Param(0.0, expert=experts).updated_by(partial(_rebalanced, rate))


def _rebalanced(rate: float, bias: Tensor, tokens: Tensor) -> Tensor:
    return bias + rate * (tokens.sum() - tokens * len(tokens)).sign()


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _marks(numbers: Tensor, count: int) -> Tensor:
    return torch.zeros(*numbers.shape[:-1], count, dtype=torch.bool, device=numbers.device).scatter(-1, numbers, True)


@crossing_positions
def _row_totals(x: Tensor) -> Tensor:
    """Gives each position of [batch, seq, n] the sum over its row. Only a loss may read it, so decoding ignores it."""
    return x.sum(1, keepdim=True).expand(x.shape)


@_row_totals.rule("lower")
@_row_totals.rule("decode")
def _lower(low: Any, x: Tensor) -> Tensor:
    totals = low.tp.unwrap(x, REPLICATED).sum(1, keepdim=True)
    if low.context.cp:
        totals = low.context.cp.start_all_gather(totals)().sum(0)
    return totals.expand(x.shape)
