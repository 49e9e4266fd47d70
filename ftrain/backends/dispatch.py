"""Expert parallelism: each token goes once to each rank that has one of its experts, and the results come back.

How many tokens a rank gets depends on the routing. A whole pass is therefore one operator, whose own shapes are fixed.
"""

from collections.abc import Sequence
from itertools import compress
from math import ceil, comb
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends.collectives import Group, Wire
from ftrain.backends.experts import ExpertPass, with_gaps
from ftrain.backends.operators import BLOCKING_COLLECTIVES, WAITING, Work, operator
from ftrain.backends.sorting import Sorting
from ftrain.core.nodes import because, value
from ftrain.core.torch_internals import process_group

# A rank keeps its hidden values if it has at most this much of an even load. A busier one makes them again.
_ROOM = 1.25


class _Trip:
    """The way of a microbatch's tokens to their experts' ranks and back."""

    def __init__(self, choices: Tensor, experts: int, group: Group, received: Tensor | None = None) -> None:
        """`experts` is the number on each rank. `received`, if it is known, has each rank's tokens and picks for us."""
        self.group, self.choices, self.experts = group, choices, experts
        ranks = torch.arange(group.size, device=choices.device)
        is_picked = choices[:, :, None] // experts == ranks
        is_visited = is_picked.any(1)
        sorting = Sorting.of(torch.where(is_visited, ranks, group.size), group.size)
        sent = torch.stack([is_visited.sum(0), is_picked.sum((0, 1))], 1)
        if received is None:
            one_each = [1] * group.size
            received = group.start_all_to_all(sent, one_each, one_each)()
        self.received = received
        # This is the pass's only wait for the device: the sizes of its messages must be known on the host.
        tokens_sent, _, tokens_received, picks_received = torch.cat([sent, received], 1).T.tolist()
        self._sizes = [tokens_sent, tokens_received]
        self._picks = sum(picks_received)
        self._sorting = sorting.cut(sum(tokens_sent))

    def go(self, gates: Tensor, *rows: Tensor) -> tuple[Sorting, Tensor, Sequence[Tensor]]:
        """Returns what this rank's experts get: its sorting, its gates and its rows."""
        # The choices travel as floats beside the gates, which holds them exactly.
        picks, rows_there = (
            self.group.start_all_to_all(self._sorting.spread(torch.cat(parts, 1)), *self._sizes)
            for parts in ([gates, self.choices.to(gates.dtype)], rows)
        )
        gates, choices = picks().chunk(2, 1)
        own = choices.long() - self.experts * process_group(self.group.name).rank()
        sorting = Sorting.of(torch.where((own >= 0) & (own < self.experts), own, self.experts), self.experts)
        return sorting.cut(self._picks), gates, rows_there().chunk(len(rows), 1)

    def come_back(self, *results: Tensor) -> list[Tensor]:
        """Returns, for each of this rank's own tokens, the sums of the ranks' `results`."""
        arriving = [self.group.start_all_to_all(x, *self._sizes[::-1]) for x in results]
        return [self._sorting.collect(each()) for each in arriving]


def _hidden_like(x: Tensor, choices: Tensor, weights: Sequence[Tensor]) -> Tensor:
    return x.new_empty(2, ceil(_ROOM * choices.numel()), weights[0].shape[1])


def _dispatched_forward(
    x: Tensor, gates: Tensor, choices: Tensor, weights: list[Tensor], counts: list[int], kernel: str,
    size: int, name: str, after: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    trip, kept = _Trip(choices, len(weights[0]), Group(name, size)), _hidden_like(x, choices, weights)
    sorting, gates, (rows,) = trip.go(gates, x)
    work = ExpertPass(sorting, weights, counts, kernel)
    hidden = work.expand(rows)
    for room, each in zip(kept, hidden, strict=True):
        room[: len(each)] = each[: len(room)]
    return trip.come_back(work.contract(gates, *hidden))[0], kept, trip.received


def _dispatched_backward(
    x: Tensor, gates: Tensor, choices: Tensor, weights: list[Tensor], counts: list[int], kernel: str,
    dy: Tensor, kept: Tensor, received: Tensor, trained: list[bool], size: int, name: str, after: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    trip = _Trip(choices, len(weights[0]), Group(name, size), received)
    sorting, gates, (rows, dy) = trip.go(gates, x, dy)
    work, used = ExpertPass(sorting, weights, counts, kernel), len(sorting.order)
    g, u = kept[:, :used] if used <= kept.shape[1] else work.expand(rows)
    dx, d_gates, gradients = work.gradients(dy, rows, gates, g, u, trained)
    return [*trip.come_back(dx, d_gates), *gradients]


def _work(node: fx.Node) -> Work:
    """Returns the cost of a pass if the routing is even."""
    arguments: Any = node.args
    x, weights, ranks = value(arguments[0]), [value(each) for each in arguments[3]], arguments[-2]
    (tokens, picks), own, width = value(arguments[2]).shape, len(weights[0]), x.shape[1]
    visits = round(tokens * ranks * (1 - comb(own * (ranks - 1), picks) / comb(own * ranks, picks)))
    flops = [2.0 * tokens * picks * each.numel() / own for each in weights]
    messages = [(visits * 2 * picks, 4), (visits * width, x.itemsize)]
    # The bytes of the sorted rows at the model's width, and at the experts'.
    wide, narrow = (tokens * picks * size * x.itemsize for size in (width, weights[0].shape[1]))
    if node.target is dispatched_forward:
        messages += [(2 * ranks, 8), (visits * width, x.itemsize)]
        traffic, workspace = 3 * wide + 11 * narrow, wide + 4 * narrow
    else:
        messages += [(visits * picks, 4), (visits * 2 * width, x.itemsize)]
        flops += [each for each, is_trained in zip(flops, arguments[9], strict=True) if is_trained]
        traffic, workspace = 8 * wide + 22 * narrow, 2 * wide + 6 * narrow
    sent = sum(numel * itemsize for numel, itemsize in messages)
    return Work(
        sum(flops),
        traffic=traffic + 2 * sent + sum(each.nbytes for each in weights),
        workspace=workspace + sent // 2,
        wires=[(Wire("all_to_all", numel, numel), itemsize) for numel, itemsize in messages],
    )


def _forward_like(x: Tensor, gates: Tensor, choices: Tensor, weights: Any, *rest: Any, **_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), _hidden_like(x, choices, weights), choices.new_empty(rest[2], 2)


def _backward_like(x: Tensor, gates: Tensor, choices: Tensor, weights: Any, *rest: Any, **_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (x, gates, *compress(weights, rest[5]))]


dispatched_forward = operator(_dispatched_forward, _forward_like, work=_work)
dispatched_backward = operator(_dispatched_backward, _backward_like, work=_work)
for _kinds in (BLOCKING_COLLECTIVES, WAITING):
    _kinds.update([dispatched_forward, dispatched_backward])


class DispatchedExperts(torch.autograd.Function):
    """Experts that are shared out over a group. The backward pass sends the tokens again, and so keeps none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gates: Tensor, choices: Tensor, settings: tuple, *weights: Tensor) -> Tensor:
        counts, kernel, group = settings
        ctx.given, ctx.group = (x, gates, choices, list(weights), counts, kernel), (group.size, group.name)
        y, *ctx.kept = dispatched_forward(*ctx.given, *ctx.group)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        trained = list(ctx.needs_input_grad[4:])
        with because("the gradient of experts"):
            dx, d_gates, *gradients = dispatched_backward(*ctx.given, dy, *ctx.kept, trained, *ctx.group)
        return dx, d_gates, None, None, *with_gaps(gradients, trained)
