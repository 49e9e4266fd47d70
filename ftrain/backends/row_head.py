"""The head for accelerators: products around one pass that turns whole rows of logits into their gradient."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.backends.adding import add_product_
from ftrain.backends.head import HeadKernel, HeadTask, combine_ranks

Softmax = Callable[[Tensor, int, Tensor, Tensor, bool, Tensor | None, Tensor | None, float], None]
"""A kernel with the arguments and the effect of `plain_softmax`."""
# With GPT-2's 50,257 tokens as they are, cuBLAS takes kernels that are 1.7 times as slow.
_ALIGN = 128


def plain_softmax(
    logits: Tensor, vocab: int, targets: Tensor, sums: Tensor, finds: bool, scales: Tensor | None,
    z_scales: Tensor | None = None, cap: float = 0.0,
) -> None:  # fmt: skip
    """Computes the softmax's sums for rows of logits, the logits' gradient, or both, in place.

    With `finds`, it writes each row's log-normalizer to `sums`, and its target's logit if this rank has that. With
    `scales`, it then replaces `logits` by their gradient. Columns past `vocab` are padding, and get a gradient of 0.
    """
    wide, is_target = logits[:, :vocab].float(), targets[:, None] == torch.arange(vocab, device=logits.device)
    wide = (wide / cap).tanh_().mul_(cap) if cap else wide
    if finds:
        sums[:, 0], sums[:, 1] = wide.logsumexp(1), torch.where(is_target, wide, 0).sum(1)
    if scales is not None:
        shares = (wide - sums[:, :1]).exp_()
        from_z = None if z_scales is None else shares * (2 * z_scales * sums[:, 0])[:, None]
        gradient = shares.sub_(is_target.float()).mul_(scales[:, None])
        gradient = gradient if from_z is None else gradient.add_(from_z)
        logits[:, :vocab] = gradient.mul_(1 - (wide / cap).square_()) if cap else gradient
        logits[:, vocab:].zero_()


def by_rows(softmax: Softmax, add_product: Callable[..., None], task: HeadTask) -> tuple[Tensor, Tensor]:
    """Runs a HeadTask with the given softmax kernel, `task.rows` rows at a time."""

    def taken(values: Tensor) -> Tensor:
        return values.contiguous() if task.wanted is None else values.index_select(0, task.wanted)

    def put_back(values: Tensor) -> Tensor:
        if task.wanted is None:
            return values
        return values.new_zeros(len(task.x), *values.shape[1:]).index_copy_(0, task.wanted, values)

    x, targets = taken(task.x), taken(task.targets)
    scales, z_scales = (None if each is None else taken(each) for each in (task.scales, task.z_scales))
    vocab, aligned = len(task.head), len(task.head) // _ALIGN * _ALIGN
    head = task.head if aligned == vocab else F.pad(task.head, (0, 0, 0, -vocab % _ALIGN))
    sums, dx = x.new_empty(len(x), 2, dtype=torch.float32), x.new_empty(0 if scales is None else x.shape)
    space, is_alone = x.new_empty(min(len(x), task.rows), len(head)), task.group.size == 1
    for at in (slice(first, first + task.rows) for first in range(0, len(x), task.rows)):
        logits = torch.mm(x[at], head.T, out=space[: len(x[at])])
        if not is_alone:
            softmax(logits, vocab, targets[at], sums[at], True, None, None, task.cap)
            sums[at] = combine_ranks(sums[at], task.group)
        if is_alone or scales is not None:
            own, own_z = (None if each is None else each[at] for each in (scales, z_scales))
            softmax(logits, vocab, targets[at], sums[at], is_alone, own, own_z, task.cap)
        if scales is not None:
            torch.mm(logits, head, out=dx[at])
        if task.d_head is not None and aligned:
            add_product(task.d_head[:aligned], logits.T[:aligned], x[at])
        if task.d_head is not None and aligned < vocab:
            task.d_head[aligned:].add_((logits.T[aligned:] @ x[at])[: vocab - aligned])
    return put_back(torch.stack([sums[:, 0] - sums[:, 1], sums[:, 0]], 1)), dx if scales is None else put_back(dx)


PLAIN = HeadKernel("plain", partial(by_rows, plain_softmax, add_product_))
