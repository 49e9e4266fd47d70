"""Cross-entropy and accuracy over a few classes."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ftrain.core.model import IGNORED
from ftrain.core.placements import REPLICATED
from ftrain.core.primitive import Primitive

if TYPE_CHECKING:
    from ftrain.compiler.lowering import Lowering

Classified = tuple[Tensor, Tensor, dict[str, Tensor]]


@Primitive
def classify(logits: Tensor, targets: Tensor) -> Classified:
    """Sums the cross-entropy over classes, and counts the right answers.

    Args:
        logits: [..., classes].
        targets: [...], with -100 for none.

    Returns:
        The summed loss, the number of targets, and `{"accuracy": how many are right}`, as a last piece does.
    """
    chosen = targets[..., None] == torch.arange(logits.shape[-1], device=targets.device)
    total = torch.where(chosen, -logits.float().log_softmax(-1), 0).sum()
    return total, (targets != IGNORED).sum(), {"accuracy": (logits.argmax(-1) == targets).sum()}


@classify.rule("outputs")
def _outputs(_: object, logits: Tensor, targets: Tensor) -> Tensor:
    return logits


@classify.rule("lower")
def _lower(low: "Lowering", logits: Tensor, targets: Tensor) -> Classified:
    low.require_ids(targets, logits.shape[-1], may_be_ignored=True)
    total, count, sums = classify(low.tp.local(logits, REPLICATED), low.tp.unwrap(targets, REPLICATED))
    return low.tp.placed(total, REPLICATED, ()), count, sums
