"""Continuous batching: each text has a slot, and a finished text's slot goes to the next prompt.

Every rank tracks all slots, so all make the same decisions. Each computes only the slots of its own data rank.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.generation.decoder import Decoder, Programs
from ftrain.generation.sampling import MAX_TOKENS, Sampling
from ftrain.runtime.reuse import Reusable
from ftrain.runtime.step import Step

_PACKED = 1024
"""The most prompt tokens that are packed into one row for prefill. A longer prompt gets a row to itself."""

_programs: WeakKeyDictionary[Step, Programs] = WeakKeyDictionary()
_idle_decoders: WeakKeyDictionary[Step, Reusable[Decoder]] = WeakKeyDictionary()


class Token(NamedTuple):
    """One generated token, with its log-probability and whether it ends its text."""

    prompt: int
    """The index of the prompt that the token continues."""
    id: int
    log_prob: float
    is_last: bool


@dataclass
class _Text:
    """A prompt's index, its ids so far, and how many of those were generated."""

    number: int
    ids: list[int]
    made: int = 0


def stream(
    step: Step, state: State, prompts: Sequence[Sequence[int]], sampling: Sampling, rows: int, first: int = 0
) -> Iterator[Token]:
    """Yields all prompts' tokens as they are made, `rows` texts at a time on each data rank.

    The prompts are numbered from `first`.
    """
    if step not in _programs:
        with torch.inference_mode(False):
            _programs[step] = Programs(step)
        _idle_decoders[step] = Reusable(step.world.backend)
    programs, texts = _programs[step], [_Text(n, [int(id) for id in ids]) for n, ids in enumerate(prompts, first)]
    for text in texts:
        if not text.ids:
            raise UserError(f"Prompt {text.number} has no tokens. Give it at least one.")
        if len(text.ids) > (programs.limit or math.inf):
            raise UserError(
                f"Prompt {text.number} has {len(text.ids)} tokens, but the model has {programs.limit} positions. "
                "Shorten it."
            )
    if rows < 1:
        raise UserError(f"batch is {rows}. Give 1 or more.")
    if not texts:
        return iter(())
    batcher = _Batcher(programs, _idle_decoders[step], texts, sampling, rows)
    return batcher.tokens(step.parameters.stored(state.params))


class _Batcher:
    """The scheduler of one call, which gives prompts their slots and alternates between prefill and decoding."""

    def __init__(
        self, programs: Programs, idle: Reusable[Decoder], texts: list[_Text], sampling: Sampling, rows: int
    ) -> None:
        self.programs, self.world, self.sampling = programs, programs.world, sampling
        mesh, place = self.world.mesh, self.world.place
        self.rows = min(rows, rounded_up(-(-len(texts) // mesh.data_ranks), 1))
        longest = min(max(len(text.ids) for text in texts) + sampling.max_tokens, programs.limit or MAX_TOKENS << 8)
        self.idle = idle
        self.decoder = self._decoder_for(rounded_up(longest, 256))
        self.waiting = deque(texts)
        self.slots: list[_Text | None] = [None] * (self.rows * mesh.data_ranks)
        self.first = (place["dp"] * mesh.fsdp + place["fsdp"]) * self.rows

    def tokens(self, stored: Mapping[str, Tensor]) -> Iterator[Token]:
        with torch.inference_mode(False):
            self.decoder.begin(stored)
        while self.waiting or any(self.slots):
            free = [slot for slot, text in enumerate(self.slots) if text is None]
            # Prefill stalls all other texts, so it waits until there is room for several.
            is_refilling = bool(self.waiting) and len(free) >= min(len(self.waiting), max(1, len(self.slots) // 4))
            with torch.inference_mode(False), torch.no_grad(), self.world.backend.computing():
                found = self._read(free) if is_refilling and self.programs.is_cached else self._advance(free)
            yield from found
        if self.decoder.end():
            self.idle.keep(self.decoder, self.decoder.nbytes)

    def _decoder_for(self, room: int) -> Decoder:
        """Returns the last call's decoder, with its CUDA graphs, if every rank still has it and it is large enough."""
        decoder = self.idle.take()
        is_unfit = decoder is None or decoder.rows != self.rows or decoder.room < room
        if self.world.hosts.largest(is_unfit)[0] or decoder is None:
            return Decoder(self.programs, self.rows, room)
        return decoder

    def _read(self, free: list[int]) -> list[Token]:
        """Prefills as many waiting prompts as fit one packed row on each data rank. Returns their first tokens."""
        lengths, taken = [0] * self.world.mesh.data_ranks, []
        for slot in sorted(free, key=lambda slot: slot % self.rows):
            used = lengths[slot // self.rows]
            if self.waiting and (not used or used + len(self.waiting[0].ids) <= _PACKED):
                lengths[slot // self.rows] += len(self.waiting[0].ids)
                self.slots[slot] = self.waiting.popleft()
                taken.append(slot)
        own = {row: text.ids for row, text in enumerate(self._own) if text and self.first + row in taken}
        return self._choose(self.decoder.read(own, rounded_up(max(lengths), 16)), taken)

    def _advance(self, free: list[int]) -> list[Token]:
        """Returns one more token for each text. With no cache, it fills the free slots and rereads every text."""
        if self.programs.is_cached:
            own = [text.ids if text else [0] for text in self._own]
            logits = self.decoder.advance([ids[-1] for ids in own], [len(ids) - 1 for ids in own])
        else:
            for slot in free[: len(self.waiting)]:
                self.slots[slot] = self.waiting.popleft()
            length = rounded_up(max(len(text.ids) for text in self.slots if text), 16)
            texts = [text.ids if text else [] for text in self._own]
            logits = self.decoder.reread(texts, min(length, self.programs.limit or length))
        return self._choose(logits, [slot for slot, text in enumerate(self.slots) if text])

    @property
    def _own(self) -> list[_Text | None]:
        return self.slots[self.first : self.first + self.rows]

    def _choose(self, logits: Tensor | None, slots: Sequence[int]) -> list[Token]:
        """Samples the next token of each of `slots`. One rank of each data rank draws; an all-reduce tells the rest."""
        world, sampling = self.world, self.sampling
        chosen = torch.zeros(len(self.slots), 2, dtype=torch.float64, device=world.device)
        if logits is not None and world.place["tp"] == world.place["cp"] == 0:
            ids = sampling.choose(logits, [text.number * MAX_TOKENS + text.made if text else 0 for text in self._own])
            log_probs = logits.log_softmax(1, dtype=torch.float32).gather(1, ids[:, None])[:, 0]
            chosen[self.first : self.first + self.rows] = torch.stack([ids.double(), log_probs.double()], 1)
        values = (world.group().start_all_reduce(chosen)() if world.mesh.size > 1 else chosen).tolist()
        found = []
        for slot in slots:
            text, (id, log_prob) = cast(_Text, self.slots[slot]), values[slot]
            if math.isnan(log_prob):
                raise self.programs.plan.precision.not_finite(f"prompt {text.number}")
            text.ids.append(int(id))
            text.made += 1
            is_full = text.made == sampling.max_tokens or len(text.ids) > (self.programs.limit or math.inf)
            found.append(Token(text.number, int(id), log_prob, is_full or int(id) in sampling.stop))
            self.slots[slot] = None if found[-1].is_last else text
        return found


def rounded_up(size: int, least: int) -> int:
    """Rounds up to one of four sizes in each octave, so that few shapes are traced."""
    unit = max(least, 1 << max(0, size.bit_length() - 3))
    return -(-size // unit) * unit
