"""From a prompt's text to its continuation's, in the form that the model was trained on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ftrain.core.errors import UserError
from ftrain.data.chat import encode_question, end_of_reply
from ftrain.data.template import Chat
from ftrain.data.tokenizers import Tokenizer

# With this many tokens of context, any tokenizer decodes a new token as it would in the full text.
_LEAD = 8


@dataclass(frozen=True)
class Prompting:
    """The conversion of prompts to ids, and of generated ids to text, for one tokenizer and model."""

    tokenizer: Tokenizer
    chat: bool
    vocab: int
    hints: Mapping[str, Any]

    def encode(self, prompt: str | Chat) -> list[int]:
        """Returns the ids of a prompt. For a chat model, a text is a user's first message."""
        tokenizer = self.tokenizer
        if isinstance(prompt, Chat):
            text, is_chat = prompt.messages[-1].text, self.chat or len(prompt.messages) > 1 or bool(prompt.arguments)
        else:
            prompt = text = prompt.encode(errors="replace").decode()
            is_chat = self.chat
        ids = encode_question(prompt, tokenizer) if is_chat else tokenizer.encode(text)
        ids = ids or [id for id in (tokenizer.bos, tokenizer.eos) if id is not None and id < self.vocab][:1]
        if not ids or max(ids) >= self.vocab:
            raise UserError(
                f"The prompt {text!r:.60} is empty, or has tokens that the model's {self.vocab:,} lack. Change it."
            )
        return ids

    @cached_property
    def stop(self) -> set[int]:
        """The ids that end a text: EOS, those that the model's configs name, and in a chat the end of a reply."""
        ends = {self.tokenizer.eos, *stated_ends(self.hints)}
        return {id for id in ends | ({end_of_reply(self.tokenizer)} if self.chat else set()) if id is not None}

    def spell(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """Yields the text of `ids` as they come. A character whose bytes span tokens waits until it is complete."""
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
    """Returns the end tokens that a Hugging Face config and its generation config name: one, several or none each."""
    named = (each.get("eos_token_id") for each in (hints, hints.get("generation") or {}))
    return [*{id: None for ids in named for id in (ids if isinstance(ids, list) else [ids]) if id is not None}]
