"""The head, its softmax and both gradients as one operator, which never holds all the logits.

A backend brings the kernel. The operators are the same for all, so the compiler's rewrites know only these.
"""

from collections.abc import Callable, Collection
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
    """The arguments of one call of a head kernel.

    The kernel returns [rows, 2], with each valid row's loss and log-normalizer, and the gradient of `x`.
    """

    x: Tensor
    head: Tensor
    """This rank's shard of the head's weight. `targets` count from its first row."""
    targets: Tensor
    valid: Tensor
    wanted: Tensor | None
    """The indices of the rows to compute, which include all valid ones, or None for every row."""
    rows: int
    """The most rows in one product."""
    tile: int
    """The most entries of the vocabulary in one product."""
    group: Group
    """The ranks over which the vocabulary is split."""
    cap: float
    """The soft cap on the logits, or 0."""
    scales: Tensor | None
    """The gradient of each row's loss; None in a forward pass."""
    z_scales: Tensor | None
    """The gradient of the square of each row's log-normalizer, if anything uses that."""
    d_head: Tensor | None
    """An fp32 total, to which the head's gradient is added."""


class HeadCall(NamedTuple):
    """What a graph's node says of one call of the head. Its tensors are fake."""

    x: Tensor
    head: Tensor
    has_table: bool
    """Whether the call is told which rows have a target, and may then copy those out."""
    kernel: "HeadKernel"
    rows: int
    tile: int
    ranks: int
    cap: float
    is_backward: bool
    trains: bool
    """Whether the call computes the gradient of the head's weight."""

    @staticmethod
    def of(node: fx.Node) -> "HeadCall":
        arguments: Any = node.args
        x, head, _, _, order, _, kernel, rows, tile, ranks, _, cap = arguments[:12]
        is_backward = node.target is not head_losses
        return HeadCall(
            x=value(x),
            head=value(head),
            has_table=order is not None,
            kernel=_KERNELS[kernel],
            rows=min(rows, len(value(x))),
            tile=tile,
            ranks=ranks,
            cap=cap,
            is_backward=is_backward,
            trains=is_backward and bool(arguments[-1]),
        )


def _even_chunks(call: HeadCall) -> list[int]:
    """Returns the sizes of the fewest equal chunks of at most `call.rows` rows."""
    tokens = len(call.x)
    return [len(chunk) for chunk in torch.empty(tokens, 0).chunk(-(-tokens // call.rows))]


def _one_chunk(call: HeadCall) -> int:
    return _even_chunks(call)[0] * (len(call.head) + 4 * call.x.shape[1]) * call.x.itemsize


@dataclass(frozen=True)
class HeadKernel:
    """A backend's implementation of the head, registered by its name so that graphs can refer to it."""

    name: str
    run: Callable[[HeadTask], tuple[Tensor, Tensor]]
    group: type[Group] = Group
    workspace: Callable[[HeadCall], int] = _one_chunk
    """Gives the most bytes that a call holds beside its results."""
    calls: Collection[Any] = ()
    """The operators that `run` calls, which a graph does not show."""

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
    """Combines each rank's `sums` over its part of the vocabulary into those over all of it.

    `sums` and the result are [rows, 2]: a row's log-sum-exp, and its target's logit.
    """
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
    """Returns the cost of a call of the head, as if every token had a target."""
    call = HeadCall.of(node)
    tokens, width = call.x.shape
    logits = tokens * len(call.head)
    matmuls = 3 if call.trains else 2 if call.is_backward else 1
    group = call.kernel.group("", call.ranks)
    return Work(
        flops=2.0 * matmuls * logits * width,
        traffic=3 * logits * call.x.itemsize if call.tile * call.rows > _CACHED else 0,
        workspace=call.kernel.workspace(call),
        wires=[(group.all_gather_wire(2 * rows), 4) for rows in _even_chunks(call) if call.ranks > 1],
    )


head_pass_ = operator(_head_pass_, _shapes, ["d_head"], _work)
head_losses = operator(_head_losses, lambda x, *_: _shapes(x)[0], work=_work)
head_gradients = operator(
    _head_gradients,
    lambda x, head, *rest: (*_shapes(x), head.new_empty(head.shape if rest[-1] else 0, dtype=torch.float32)),
    work=_work,
)
HEAD_OPERATORS = (head_pass_, head_losses, head_gradients)


class _Losses(torch.autograd.Function):
    """The head for autograd. Its backward pass recomputes the losses, so the compiler can drop the forward call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, head)
        ctx.set_materialize_grads(False)
        ctx.rest = rest
        losses, log_totals = head_losses(x, head, *rest).unbind(1)
        # Squaring here makes a z-loss linear in the outputs, so that it needs no extra pass over the logits.
        return losses.clone(), log_totals.square()

    @staticmethod
    def backward(ctx: Any, scales: Tensor | None, z_scales: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, head), trains = ctx.saved_tensors, ctx.needs_input_grad[1]
        scales = x.new_zeros(len(x), dtype=torch.float32) if scales is None else scales
        _, dx, d_head = head_gradients(x, head, *ctx.rest, scales, z_scales, trains)
        return dx, d_head if trains else None, *[None] * len(ctx.rest)
