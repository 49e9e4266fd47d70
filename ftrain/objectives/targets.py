"""Cross-entropy against a batch's `targets`, over a vocabulary or over classes."""

from collections.abc import Mapping

from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.model import IGNORED
from ftrain.core.result import Result
from ftrain.core.tree import Tree
from ftrain.primitives.classify import Classified, classify
from ftrain.primitives.logits import Logits, Scores, plain_scores


def logits_in(outputs: Tree) -> Logits | Tensor:
    """Finds the logits in a model's outputs, and raises if there are none.

    Args:
        outputs: `ft.nn.Logits`, a tensor, or a dict that has either as "logits".

    Returns:
        The `Logits` or the tensor, unchanged.
    """
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
    if not isinstance(logits, Logits | Tensor):
        raise UserError(
            'This model has no logits. Its outputs must be ft.nn.Logits, a tensor, or a dict with "logits".'
        )
    return logits


def score(outputs: Tree, targets: Tensor) -> Scores:
    """Scores targets under any language model's outputs.

    Args:
        outputs: `ft.nn.Logits`, a tensor [batch, seq, vocab], or a dict that has either as "logits".
        targets: [batch, seq], with -100 for none.

    Returns:
        Each token's `.log_probs` and `.z`, both [batch, seq].
    """
    logits = logits_in(outputs)
    return logits.score(targets) if isinstance(logits, Logits) else plain_scores(logits, targets)


def next_token(outputs: Tree, batch: Tree, z_loss: float = 0.0) -> Tree:
    """Computes a language model's objective, the cross-entropy of `batch["targets"]`.

    Args:
        outputs: As `score` takes them.
        batch: Has `targets`, [batch, seq], with -100 for none.
        z_loss: The weight of an added loss that keeps the softmax's normalizer near 1. Set it with `functools.partial`.

    Returns:
        The summed loss and the number of targets; with a z-loss, in a `Result` that adds it as "z_loss".
    """
    scores = score(outputs, batch["targets"])
    loss = -scores.log_probs.sum(), (batch["targets"] != IGNORED).sum()
    return Result(loss, losses={"z_loss": z_loss * scores.z.sum()}) if z_loss else loss


def classes(outputs: Tree, batch: Tree) -> Classified:
    """Computes a classifier's objective: the cross-entropy of `batch["targets"]`, and the accuracy.

    Args:
        outputs: Logits, [..., classes].
        batch: Has `targets`, [...], with -100 for none.

    Returns:
        The summed loss, the number of targets, and `{"accuracy": how many are right}`.
    """
    logits = logits_in(outputs)
    return classify(logits.dense() if isinstance(logits, Logits) else logits, batch["targets"])
