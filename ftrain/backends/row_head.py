"""The head for accelerators: products around one pass that turns whole rows of logits into their gradient."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.backends.adding import add_product_
from ftrain.backends.head import HeadKernel, HeadTask, combine_ranks

Softmax = Callable[[Tensor, int, Tensor, Tensor, bool, Tensor | None], None]
"""(logits, vocabulary, targets, sums, whether to find the sums, scales), as `plain_softmax` defines it."""

# With GPT-2's 50,257 tokens as they are, cuBLAS takes kernels that are 1.7 times as slow.
_ALIGN = 128


def plain_softmax(
    logits: Tensor, vocab: int, targets: Tensor, sums: Tensor, finds: bool, scales: Tensor | None
) -> None:
    """Finds each row's `sums`: the log of its summed exponentials, and its target's logit if that is here.

    With `scales`, it then replaces `logits` by their gradient. Columns past `vocab` are padding, and get none.
    """
    wide, is_target = logits[:, :vocab].float(), targets[:, None] == torch.arange(vocab, device=logits.device)
    if finds:
        sums[:, 0], sums[:, 1] = wide.logsumexp(1), torch.where(is_target, wide, 0).sum(1)
    if scales is not None:
        logits[:, :vocab] = (wide - sums[:, :1]).exp_().sub_(is_target.float()).mul_(scales[:, None])
        logits[:, vocab:].zero_()


def by_rows(softmax: Softmax, add_product: Callable[..., None], task: HeadTask) -> tuple[Tensor, Tensor]:
    def taken(values: Tensor) -> Tensor:
        return values.contiguous() if task.wanted is None else values.index_select(0, task.wanted)

    def put_back(values: Tensor) -> Tensor:
        if task.wanted is None:
            return values
        return values.new_zeros(len(task.x), *values.shape[1:]).index_copy_(0, task.wanted, values)

    x, targets, scales = taken(task.x), taken(task.targets), None if task.scales is None else taken(task.scales)
    vocab, aligned = len(task.head), len(task.head) // _ALIGN * _ALIGN
    head = task.head if aligned == vocab else F.pad(task.head, (0, 0, 0, -vocab % _ALIGN))
    sums, dx = x.new_empty(len(x), 2, dtype=torch.float32), x.new_empty(0 if scales is None else x.shape)
    space, is_alone = x.new_empty(min(len(x), task.rows), len(head)), task.group.size == 1
    for at in (slice(first, first + task.rows) for first in range(0, len(x), task.rows)):
        logits = torch.mm(x[at], head.T, out=space[: len(x[at])])
        if not is_alone:
            softmax(logits, vocab, targets[at], sums[at], True, None)
            sums[at] = combine_ranks(sums[at], task.group)
        if is_alone or scales is not None:
            softmax(logits, vocab, targets[at], sums[at], is_alone, None if scales is None else scales[at])
        if scales is not None:
            torch.mm(logits, head, out=dx[at])
        if task.d_head is not None and aligned:
            add_product(task.d_head[:aligned], logits.T[:aligned], x[at])
        if task.d_head is not None and aligned < vocab:
            task.d_head[aligned:].add_((logits.T[aligned:] @ x[at])[: vocab - aligned])
    return put_back(sums[:, 0] - sums[:, 1]), dx if scales is None else put_back(dx)


PLAIN = HeadKernel("plain", partial(by_rows, plain_softmax, add_product_))
