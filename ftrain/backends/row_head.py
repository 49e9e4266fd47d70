"""The head for accelerators: products around one pass that turns whole rows of logits into their gradient."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.backends.adding import add_product_
from ftrain.backends.head import HeadCall, HeadKernel, HeadTask, combine_ranks

Softmax = Callable[[Tensor, int, Tensor, Tensor, bool, Tensor | None, Tensor | None, float], None]
"""A kernel with the arguments and the effect of `plain_softmax`."""
# With GPT-2's 50,257 tokens as they are, cuBLAS takes kernels that are 1.7 times as slow.
_ALIGN = 128
# The plain softmax holds two fp32 copies of this many logits at a time.
_PLAIN_LOGITS = 1 << 24


def padded(vocab: int) -> int:
    """Returns the width of a row of logits."""
    return vocab + -vocab % _ALIGN


def plain_softmax(
    logits: Tensor, vocab: int, targets: Tensor, sums: Tensor, finds: bool, scales: Tensor | None,
    z_scales: Tensor | None = None, cap: float = 0.0,
) -> None:  # fmt: skip
    """Computes the softmax's sums for rows of logits, the logits' gradient, or both, in place.

    With `finds`, it writes each row's log-normalizer to `sums`, and its target's logit if this rank has that. With
    `scales`, it then replaces `logits` by their gradient. Columns past `vocab` are padding, and get a gradient of 0.
    """
    at_once = _plain_rows(vocab)
    for first in range(0, len(logits), at_once):
        rows = slice(first, first + at_once)
        is_here = (targets[rows] >= 0) & (targets[rows] < vocab)
        columns = targets[rows].clamp(0, vocab - 1)[:, None]
        wide = logits[rows, :vocab].to(torch.float32, copy=True)
        if cap:
            wide.div_(cap).tanh_().mul_(cap)
        if finds:
            sums[rows, 0] = wide.logsumexp(1)
            sums[rows, 1] = torch.where(is_here, wide.gather(1, columns)[:, 0], 0)
        if scales is not None:
            log_totals = sums[rows, 0]
            weights = scales[rows] if z_scales is None else scales[rows] + 2 * z_scales[rows] * log_totals
            _to_gradient_(wide, log_totals, weights, columns, torch.where(is_here, scales[rows], 0), cap)
            logits[rows, :vocab] = wide
            logits[rows, vocab:].zero_()


def _to_gradient_(
    logits: Tensor, log_totals: Tensor, weights: Tensor, columns: Tensor, target_weights: Tensor, cap: float
) -> None:
    """Replaces each row by its softmax times `weights`, less `target_weights` in its target's column."""
    slopes = (logits / cap).square_().neg_().add_(1) if cap else None
    logits.sub_(log_totals[:, None]).exp_().mul_(weights[:, None])
    logits.scatter_add_(1, columns, -target_weights[:, None])
    if slopes is not None:
        logits.mul_(slopes)


def _plain_rows(vocab: int) -> int:
    return max(1, _PLAIN_LOGITS // vocab)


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


def _workspace(call: HeadCall) -> int:
    """Returns the most bytes that `by_rows` holds beside its results."""
    vocab, width = call.head.shape
    itemsize = call.x.itemsize
    held = call.rows * padded(vocab) * itemsize
    if padded(vocab) != vocab:
        held += padded(vocab) * width * itemsize
    if call.has_table:
        held += call.x.nbytes * (2 if call.is_backward else 1)
    passing = 0
    if plain_softmax in call.kernel.calls:
        passing = 2 * 4 * min(call.rows, _plain_rows(vocab)) * vocab
    if call.trains and itemsize < 4 and add_product_ in call.kernel.calls:
        # This operator makes a 16-bit term of the weight's size before it adds that to the total.
        passing = max(passing, call.head.nbytes)
    return held + passing


@cache
def row_kernel(softmax: Softmax, add_product: Callable[..., None]) -> HeadKernel:
    """Returns the head that is made of this softmax, and this way to accumulate the weight's gradient."""
    name = f"{softmax.__name__} and {add_product.__name__}"
    run = partial(by_rows, softmax, add_product)
    return HeadKernel(name, run, workspace=_workspace, calls=(softmax, add_product))


PLAIN = row_kernel(plain_softmax, add_product_)
