"""The head of a language model: logits over a vocabulary, which a step never has to hold all at once."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Shard

from ftrain.core.model import IGNORED
from ftrain.core.placements import REPLICATED, placement_of
from ftrain.core.primitive import Primitive
from ftrain.core.torch_internals import pytree
from ftrain.primitives.linear import linear

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering


class Scores(NamedTuple):
    """Two fp32 values for each token, in the shape of the targets. Both are 0 where the target is -100."""

    log_probs: Tensor
    """The log-probability of the target."""
    z: Tensor
    """The square of the softmax's log-normalizer. A z-loss is a small multiple of its sum."""


@dataclass(frozen=True)
class Logits:
    """The logits `x @ head.T`, described and not yet computed. A language model returns this as its outputs.

    Args:
        x: [..., embed], usually [batch, seq, embed].
        head: [vocab, embed].
        scale: What the logits are multiplied by.
        cap: After that, they become `cap * tanh(logits / cap)`.
    """

    x: Tensor
    head: Tensor
    scale: float = 1.0
    cap: float | None = None

    def dense(self) -> Tensor:
        """Computes and returns all the logits, [..., vocab]."""
        logits = linear(self._scaled, self.head)
        return self.cap * torch.tanh(logits.float() / self.cap) if self.cap else logits

    def score(self, targets: Tensor) -> Scores:
        """Scores targets while holding only a few rows of logits at once.

        Args:
            targets: [...], an id for each token of `x`, with -100 for none.

        Returns:
            Each token's `.log_probs` and `.z`, both [...].
        """
        return _cross_entropy(self._scaled, self.head, targets, self.cap)

    def log_probs(self, targets: Tensor) -> Tensor:
        """Returns the log-probability of each of `targets`, in their shape, with 0 where the target is -100."""
        return self.score(targets).log_probs

    @property
    def _scaled(self) -> Tensor:
        return self.x if self.scale == 1 else self.x * self.scale


pytree.register_dataclass(Logits)


def log_probs(x: Tensor, head: Tensor, targets: Tensor, *, scale: float = 1.0, cap: float | None = None) -> Tensor:
    """Gives each target's log-probability under the logits `x @ head.T`, without holding all of those.

    A loss that is linear in the result takes three products with the head, or two if that is frozen. Any other loss
    takes a fourth, and again two if it is frozen.

    Args:
        x: [batch, seq, embed].
        head: [vocab, embed].
        targets: [batch, seq], with -100 for none.
        scale: As in `Logits`.
        cap: As in `Logits`.

    Returns:
        [batch, seq] in fp32, with 0 where the target is -100.

    Example:
        >>> ft.nn.log_probs(torch.ones(1, 2, 8), torch.zeros(4, 8), torch.tensor([[3, -100]])).exp()
        tensor([[0.2500, 1.0000]])
    """
    return Logits(x, head, scale, cap).log_probs(targets)


def cross_entropy(x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Sums the cross-entropy of the logits `x @ head.T`, without holding all of those.

    Args:
        x: [batch, seq, embed].
        head: [vocab, embed].
        targets: [batch, seq], with -100 for none.

    Returns:
        The summed loss and the number of targets, which is what a last piece returns.
    """
    return -log_probs(x, head, targets).sum(), (targets != IGNORED).sum()


def plain_scores(logits: Tensor, targets: Tensor) -> Scores:
    """Returns the scores of logits that are already computed."""
    flat, ids = logits.float().flatten(0, -2), targets.flatten()
    losses = F.cross_entropy(flat, ids, ignore_index=IGNORED, reduction="none")
    return Scores(-losses.view(targets.shape), (flat.logsumexp(1).square() * (ids != IGNORED)).view(targets.shape))


@Primitive
def _cross_entropy(x: Tensor, head: Tensor, targets: Tensor, cap: float | None) -> Scores:
    return plain_scores(Logits(x, head, cap=cap).dense(), targets)


@_cross_entropy.rule("outputs")
def _outputs(_: object, x: Tensor, head: Tensor, targets: Tensor, cap: float | None) -> Logits:
    return Logits(x, head, cap=cap)


@_cross_entropy.rule("lower")
def _lower(low: "Lowering", x: Tensor, head: Tensor, targets: Tensor, cap: float | None) -> Scores:
    """Scores on one tp rank. With the vocabulary split, each takes all tokens, and the kernel combines their sums."""
    tp, ids = low.tp, low.tp.unwrap(targets, REPLICATED).flatten()
    low.require_ids(targets, len(head), may_be_ignored=True)
    split = Shard(0) if placement_of(head) == Shard(0) else REPLICATED
    rows = (tp.local(x, REPLICATED) if split == REPLICATED else tp.shared(x)).flatten(0, -2)
    part, first = tp.local(head, split), tp.box(head.shape, split).offsets[0]
    group = tp.group(is_alone=split == REPLICATED)
    # This goes by the full vocabulary's size, since ranks with unequal shards must cut the rows alike.
    at_once = min(1 << max(1, low.backend.head_logits * group.size // len(head)).bit_length() - 1, len(ids))
    found = low.backend.score(
        rows.to(part.dtype),
        part,
        ids - first,
        ids != IGNORED,
        cap,
        at_once,
        group,
        low.lister(targets),
        low.is_compiled,
    )
    return Scores(*(tp.placed(each.view(targets.shape), REPLICATED, targets.shape) for each in found))
