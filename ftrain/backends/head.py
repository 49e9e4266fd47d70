"""The head, its softmax and both gradients as one operator, which never holds all the logits.

A backend brings the kernel. The operators are the same for all, so the compiler's rewrites know only these.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftrain.backends.collectives import Group
from ftrain.backends.operators import Work, operator
from ftrain.backends.tables import Listed
from ftrain.core.nodes import value
from ftrain.primitives.logits import Scores

# More logits than this at once do not stay in a cache.
_CACHED = 1 << 22


class HeadTask(NamedTuple):
    """One call's work. A kernel returns [rows, 2], each valid row's loss and log-normalizer; and `x`'s gradient."""

    x: Tensor
    head: Tensor
    """This rank's part of the vocabulary, from which `targets` count."""
    targets: Tensor
    valid: Tensor
    wanted: Tensor | None
    """Numbers of rows, among which are all the valid ones; None for every row."""
    rows: int
    tile: int
    """The most rows, and the most tokens of the vocabulary, in one product."""
    group: Group
    """The ranks that share the vocabulary."""
    cap: float
    """The soft cap on the logits, or 0."""
    scales: Tensor | None
    """The gradient of each row's loss; None in a forward pass."""
    z_scales: Tensor | None
    """The gradient of the square of each row's log-normalizer, if anything uses that."""
    d_head: Tensor | None
    """An fp32 total, to which the head's gradient is added."""


@dataclass(frozen=True)
class HeadKernel:
    name: str
    run: Callable[[HeadTask], tuple[Tensor, Tensor]]
    group: type[Group] = Group

    def __post_init__(self) -> None:
        # An operator's arguments cannot be functions, so graphs name their kernel.
        _KERNELS[self.name] = self

    def score(
        self, x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, cap: float | None, listed: Listed | None,
        rows: int, tile: int, group: Group,
    ) -> Scores:  # fmt: skip
        """Returns each row's scores, for autograd. Those of a row that is not `valid` are 0."""
        settings = self.name, rows, tile, group.size, group.name, float(cap or 0)
        losses, z = _Losses.apply(x, head, targets, valid, *(listed or (None, None)), *settings)
        return Scores(torch.where(valid, -losses, 0), torch.where(valid, z, 0))


_KERNELS: dict[str, HeadKernel] = {}


def combine_ranks(sums: Tensor, group: Group) -> Tensor:
    """[rows, 2] has the log of a row's summed exponentials and its target's logit; gives those of all ranks' parts."""
    everyone = group.start_all_gather(sums)()
    return torch.stack([everyone[..., 0].logsumexp(0), everyone[..., 1].sum(0)], 1)


def _head_pass_(
    x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, order: Tensor | None, count: Tensor | None,
    kernel: str, rows: int, tile: int, ranks: int, group: str, cap: float, scales: Tensor | None,
    z_scales: Tensor | None, d_head: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    chosen = _KERNELS[kernel]
    used = len(x) if count is None else count.tolist()[0]
    wanted = order[:used] if order is not None and used < len(x) else None
    rest = rows, tile, chosen.group(group, ranks), cap, scales, z_scales, d_head
    return chosen.run(HeadTask(x, head, targets, valid, wanted, *rest))


def _head_losses(
    x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, order: Tensor | None, count: Tensor | None,
    kernel: str, rows: int, tile: int, ranks: int, group: str, cap: float,
) -> Tensor:  # fmt: skip
    return _head_pass_(x, head, targets, valid, order, count, kernel, rows, tile, ranks, group, cap, None, None, None)[
        0
    ]


def _head_gradients(
    x: Tensor, head: Tensor, targets: Tensor, valid: Tensor, order: Tensor | None, count: Tensor | None,
    kernel: str, rows: int, tile: int, ranks: int, group: str, cap: float, scales: Tensor, z_scales: Tensor | None,
    trains: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_head = head.new_zeros(head.shape if trains else 0, dtype=torch.float32)
    task = x, head, targets, valid, order, count, kernel, rows, tile, ranks, group, cap
    return *_head_pass_(*task, scales, z_scales, d_head if trains else None), d_head


def _shapes(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), 2, dtype=torch.float32), x.new_empty(x.shape)


def _work(node: fx.Node) -> Work:
    """As if every token had a target."""
    arguments: Any = node.args
    x, head, (kernel, rows, tile, ranks) = value(arguments[0]), value(arguments[1]), arguments[6:10]
    chunks = [len(each) for each in torch.empty(len(x), 0).chunk(-(-len(x) // rows))]
    logits, group = len(x) * len(head), _KERNELS[kernel].group("", ranks)
    products = 1 if node.target is head_losses else 2 + bool(arguments[-1])
    return Work(
        flops=2.0 * products * logits * x.shape[1],
        traffic=3 * logits * x.itemsize * (tile * rows > _CACHED),
        workspace=chunks[0] * (len(head) + 4 * x.shape[1]) * x.itemsize,
        wires=[(group.all_gather_wire(2 * each), 4) for each in chunks if ranks > 1],
    )


head_pass_ = operator(_head_pass_, _shapes, ["d_head"], _work)
head_losses = operator(_head_losses, lambda x, *_: _shapes(x)[0], work=_work)
head_gradients = operator(
    _head_gradients,
    lambda x, head, *rest: (*_shapes(x), head.new_empty(head.shape if rest[-1] else 0, dtype=torch.float32)),
    work=_work,
)


class _Losses(torch.autograd.Function):
    """The backward pass makes the losses again; in one graph, the compiler drops the forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, head)
        ctx.set_materialize_grads(False)
        ctx.rest = rest
        losses, log_totals = head_losses(x, head, *rest).unbind(1)
        # Squared in here, a z-loss is linear in what comes out, and so needs no pass of its own.
        return losses.clone(), log_totals.square()

    @staticmethod
    def backward(ctx: Any, scales: Tensor | None, z_scales: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, head), trains = ctx.saved_tensors, ctx.needs_input_grad[1]
        scales = x.new_zeros(len(x), dtype=torch.float32) if scales is None else scales
        _, dx, d_head = head_gradients(x, head, *ctx.rest, scales, z_scales, trains)
        return dx, d_head if trains else None, *[None] * len(ctx.rest)
