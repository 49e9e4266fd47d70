"""Objectives on preference pairs, DPO among them."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.model import IGNORED
from ftrain.core.tree import Tree
from ftrain.objectives.targets import score
from ftrain.primitives.along_row import along_row

PROMPT, CHOSEN, REJECTED = range(3)
"""The values of a batch's `branches`."""
SHARES_PROMPTS = "shares_prompts"
"""The key by which `ft.models.on_pairs` shows an objective that the replies were kept apart."""


class Pairs:
    """The figures of each pair in a batch, for a preference loss. Only those that are used are computed.

    Each is [batch, seq], and holds a pair's value at the pair's last token, so that it splits as the batch does.
    Combine them with any elementwise operators, and add the result up with `sum`.

    Args:
        outputs: The model's outputs.
        batch: A batch of pairs.
    """

    def __init__(self, outputs: Tree, batch: Tree) -> None:
        if SHARES_PROMPTS not in batch:
            raise UserError(
                "A preference objective needs data with `chosen` and `rejected`; and in the library, "
                "ft.models.on_pairs(model, objective)."
            )
        self._batch, self._log_probs = batch, score(outputs, batch["targets"]).log_probs
        self._is_last = cast(Tensor, counted(batch))

    @property
    def log_probs(self) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the whole chosen and rejected replies."""
        return self._totals(self._log_probs)

    @property
    def reference(self) -> tuple[Tensor, Tensor]:
        """The same under the model that the run started from."""
        return self._totals(self._batch["reference"])

    @property
    def lengths(self) -> tuple[Tensor, Tensor]:
        """The numbers of targets in the two replies, at least 1."""
        chosen, rejected = self._totals(self._batch["targets"] != IGNORED)
        return chosen.clamp(min=1), rejected.clamp(min=1)

    @property
    def count(self) -> Tensor:
        """The number of pairs, a scalar."""
        return self._is_last.sum()

    def sum(self, values: Tensor) -> Tensor:
        """Adds up one value for each pair."""
        return torch.where(self._is_last, values, 0).sum()

    def _totals(self, values: Tensor) -> tuple[Tensor, Tensor]:
        sides = torch.stack(
            [torch.where(self._batch["branches"] == each, values, 0) for each in (CHOSEN, REJECTED)], -1
        )
        chosen, rejected = along_row(_totals_so_far, sides.float(), self._batch["documents"]).unbind(-1)
        return chosen, rejected


def dpo(outputs: Tree, batch: Tree, beta: float = 0.1) -> Tree:
    """Direct preference optimization (arXiv 2305.18290), for `ft.models.on_pairs`.

    Args:
        outputs: A language model's outputs.
        batch: A batch of pairs, with the reference's log-probabilities.
        beta: How strongly the model is held to the reference. Set it with `functools.partial`.

    Returns:
        The summed loss, the number of pairs, and the sums "accuracy" and "margin" (of the implicit rewards).
    """
    pairs = Pairs(outputs, batch)
    chosen, rejected = (own - reference for own, reference in zip(pairs.log_probs, pairs.reference, strict=True))
    margin = beta * (chosen - rejected)
    return (
        pairs.sum(-F.logsigmoid(margin)),
        pairs.count,
        {"accuracy": pairs.sum(margin > 0), "margin": pairs.sum(margin)},
    )


def counted(batch: Tree) -> Tensor | None:
    """Returns [batch, seq], true for each unit of the batch's count: a pair's last token, or else a target."""
    if SHARES_PROMPTS in batch:
        return along_row(_ends_a_document, batch["documents"]) & (batch["branches"] == REJECTED)
    return batch["targets"] != IGNORED if "targets" in batch else None


def knows_pairs(fn: object) -> bool:
    """Returns whether a function that is given to `along_row` keeps a pair's two replies apart."""
    return fn in (_ends_a_document, _totals_so_far)


def _ends_a_document(documents: Tensor) -> Tensor:
    return F.pad(documents[:, 1:] != documents[:, :-1], (0, 1), value=True)


def _totals_so_far(values: Tensor, documents: Tensor) -> Tensor:
    """Sums [batch, seq, n] from each document's start. A difference of fp64 running sums needs no atomic adds."""
    places = torch.arange(documents.shape[1], device=documents.device)
    starts = torch.where(documents != documents.roll(1, 1), places, 0).cummax(1).values
    running = values.double().cumsum(1)
    before = (running - values).gather(1, starts[..., None].expand_as(values))
    return (running - before).float()
