"""Losses. Each returns a sum and a count, since means of means would depend on the layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.core.model import IGNORED
from ftrain.core.primitive import primitive


@primitive
def cross_entropy(x: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of the logits `x @ head.T`, and the number of targets other than -100.

    It takes the head, and not logits, so that a compiled step never has to hold all of them.
    """
    logits = F.linear(x.to(head.dtype), head).float().flatten(0, -2)
    total = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum")
    return total, (targets != IGNORED).sum()


@primitive
def classify(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The summed loss of `logits` [..., classes], the number of targets other than -100, and how many are right."""
    chosen = targets[..., None] == torch.arange(logits.shape[-1], device=targets.device)
    total = torch.where(chosen, -logits.float().log_softmax(-1), 0).sum()
    return total, (targets != IGNORED).sum(), {"accuracy": (logits.argmax(-1) == targets).sum()}
