"""Sampling of the next tokens. A draw depends only on the seed, the prompt's index and the token's index."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ftrain.core import keys
from ftrain.core.errors import UserError

MAX_TOKENS = 1 << 20


@dataclass(frozen=True)
class Sampling:
    """The settings of `ft.sample`, which describes them."""

    max_tokens: int = 64
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    stop: Collection[int] = ()

    def __post_init__(self) -> None:
        if not 0 < self.max_tokens <= MAX_TOKENS:
            raise UserError(f"max_tokens is {self.max_tokens}. Give 1 to {MAX_TOKENS:,}.")
        if not self.temperature >= 0 or not 0 < self.top_p <= 1 or (self.top_k is not None and self.top_k < 1):
            raise UserError("Give a temperature of 0 or more, a top_k of 1 or more, and a top_p above 0 and up to 1.")

    def choose(self, logits: Tensor, draws: Sequence[int]) -> Tensor:
        """Picks an id for each row of `logits`, [rows, vocab]. `draws` numbers each row's random value."""
        if self.temperature == 0:
            return logits.argmax(1)
        wide, ids = logits.double(), None
        if self.top_k or self.top_p < 1:
            wide, ids = wide.topk(min(self.top_k or wide.shape[1], wide.shape[1]))
        totals = (wide / self.temperature).softmax(1).cumsum(1)
        last = (totals[:, :-1] < self.top_p).sum(1, keepdim=True)
        uniform = (keys.signed_uniform(keys.key(self.seed, "sample"), torch.tensor(draws)) + 1) / 2
        index = (totals < uniform.to(logits.device)[:, None] * totals.gather(1, last)).sum(1, keepdim=True)
        return (index if ids is None else ids.gather(1, index))[:, 0]
