"""From a model's logits to the next token. The draw depends on the seed and the token's number alone."""

from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ftrain.core import keys
from ftrain.core.errors import UserError

MAX_TOKENS = 1 << 20

Logits = Generator[Tensor, int, None]
"""Yields the logits of the next token and is sent the one chosen. It ends where the model's positions do."""


class Decoder(Protocol):
    def __call__(self, prompt: Sequence[int], length: int) -> Logits:
        """`length` is the most tokens that there will be, the prompt's included."""


@dataclass(frozen=True)
class Sampling:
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

    def continuation(self, decoder: Decoder, prompt: Sequence[int]) -> Iterator[int]:
        if not len(prompt):
            raise UserError("The prompt has no tokens. Give it at least one.")
        stream = decoder([int(id) for id in prompt], len(prompt) + self.max_tokens)
        logits = next(stream)
        for number in range(self.max_tokens):
            if (token := self.choose(logits, number)) in self.stop:
                return
            yield token
            try:
                logits = stream.send(token) if number + 1 < self.max_tokens else logits
            except StopIteration:
                return

    def choose(self, logits: Tensor, number: int) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        wide = logits.cpu().double()
        ids = None
        if self.top_k or self.top_p < 1:
            wide, ids = wide.topk(min(self.top_k or len(wide), len(wide)))
        totals = ((wide - wide.max()) / self.temperature).softmax(0).cumsum(0)
        totals = totals[: int((totals < self.top_p).sum()) + 1]
        draw = (keys.signed_uniform(keys.key(self.seed, "sample"), totals.new_tensor(number).long()) + 1) / 2
        index = int((totals < draw * totals[-1]).sum())
        return index if ids is None else int(ids[index])
