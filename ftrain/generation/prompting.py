"""From a prompt's text to its continuation's, in the form that the model was trained on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ftrain.core.errors import UserError
from ftrain.data.chat import encode_question, end_of_reply
from ftrain.data.tokenizers import Tokenizer

# Enough tokens before a new one for any tokenizer to spell it as it would in the whole text.
_LEAD = 8


@dataclass(frozen=True)
class Prompting:
    tokenizer: Tokenizer
    chat: bool
    vocab: int
    hints: Mapping[str, Any]

    def encode(self, text: str) -> list[int]:
        tokenizer, text = self.tokenizer, text.encode(errors="replace").decode()
        ids = encode_question(text, tokenizer) if self.chat else tokenizer.encode_whole([text])[0].tolist()
        ids = ids or [id for id in (tokenizer.bos, tokenizer.eos) if id is not None and id < self.vocab][:1]
        if not ids or max(ids) >= self.vocab:
            raise UserError(
                f"The prompt {text!r:.60} is empty, or has tokens that the model's {self.vocab:,} lack. Change it."
            )
        return ids

    @cached_property
    def stop(self) -> set[int]:
        ends = {self.tokenizer.eos, *stated_ends(self.hints)}
        return {id for id in ends | ({end_of_reply(self.tokenizer)} if self.chat else set()) if id is not None}

    def spell(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text as it comes. A character whose bytes span tokens is held back until it is whole."""
        decode, lead, pending = self.tokenizer.decode, [] if self.chat else prompt[-_LEAD:], []
        for id in ids:
            pending.append(id)
            text = decode(lead + pending)
            if not text.endswith("\ufffd") or len(pending) > _LEAD:
                yield text[len(decode(lead)) :]
                lead, pending = (lead + pending)[-_LEAD:], []
        if pending:
            yield decode(lead + pending)[len(decode(lead)) :]


def stated_ends(hints: Mapping[str, Any]) -> list[int]:
    """A config, and a generation config, each name one end token, several, or none."""
    named = (each.get("eos_token_id") for each in (hints, hints.get("generation") or {}))
    return [*{id: None for ids in named for id in (ids if isinstance(ids, list) else [ids]) if id is not None}]
