"""A conversation as tokens, and which of them the model is to learn: each reply, and the token that ends it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ftrain.core.errors import UserError
from ftrain.data.tokenizers import Tokenizer

REPLY = "assistant"

_HEADINGS = {"system": "System", "user": "Instruction", "tool": "Input"}
# A noncharacter, which text does not hold and templates do not strip.
_MARK = "\ufdd0"


class Message(NamedTuple):
    role: str
    content: str
    learned: bool = False
    input: str | None = None
    """Alpaca's: what the instruction is about."""


class TemplateRefusal(UserError):
    pass


@dataclass(frozen=True)
class Draft:
    """A chat's text in pieces that are tokenized apart; or whole, with the characters of its replies."""

    pieces: list[str]
    replies: list[tuple[int, int]]


def draft(messages: Sequence[Message], tokenizer: Tokenizer) -> Draft:
    if tokenizer.template is None:
        return Draft(_with_headings(messages)[:-1], [])
    text = _render(messages, tokenizer)
    # Stock templates mark nothing, and a reply's words may also be in a question; so each end is marked.
    parts = _render([_marked(each) if each.learned else each for each in messages], tokenizer).split(_MARK)
    replies = [message.content.strip() for message in messages if message.learned]
    if "".join(parts) != text or len(parts) != len(replies) + 1:
        raise TemplateRefusal("the chat template rewrites or drops the end of a reply, so it cannot be located")
    spans, end = [], 0
    for part, reply in zip(parts, replies, strict=False):
        end += len(part)
        spans.append((end - _shared_ending(part, reply), end))
    return Draft([text], spans)


def encode_chats(
    chats: Sequence[Sequence[Message]], drafts: Sequence[Draft], tokenizer: Tokenizer
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each chat's ids, and whether each is learned."""
    texts = [piece for each in drafts for piece in each.pieces]
    if tokenizer.template is not None:
        return [_located(each, *found, tokenizer) for each, found in zip(drafts, tokenizer.locate(texts), strict=True)]
    pieces, encoded = iter(tokenizer.encode(texts)), []
    for messages in chats:
        parts = [(_start(tokenizer), False)]
        for reply in (message for message in messages if message.role == REPLY):
            parts += [(next(pieces), False), (next(pieces), reply.learned), (_end(tokenizer), reply.learned)]
        ids = np.concatenate([np.asarray(part, np.int64) for part, _ in parts])
        encoded.append((ids, np.repeat([learned for _, learned in parts], [len(part) for part, _ in parts])))
    return encoded


def encode_question(text: str, tokenizer: Tokenizer) -> list[int]:
    """The ids up to where the reply to `text` begins."""
    messages = [Message("user", text)]
    if tokenizer.template is not None:
        return tokenizer.encode([_render(messages, tokenizer, add_generation_prompt=True)])[0].tolist()
    return [*_start(tokenizer), *tokenizer.encode(_with_headings(messages))[0].tolist()]


def end_of_reply(tokenizer: Tokenizer) -> int:
    chat = [Message("user", "a"), Message(REPLY, "b", True)]
    ((ids, learned),) = encode_chats([chat], [draft(chat, tokenizer)], tokenizer)
    return int(ids[learned][-1])


def _with_headings(messages: Sequence[Message]) -> list[str]:
    """Alternately what leads up to a reply and the reply; last, what would lead up to one more."""
    pieces: list[str] = []
    sections: list[str] = []
    for message in (*messages, None):
        if message is None or message.role == REPLY:
            pieces += ["\n\n" * bool(pieces) + "\n\n".join([*sections, "### Response:"])]
            pieces, sections = [*pieces, message.content] if message else pieces, []
        else:
            sections += [f"### {_HEADINGS[message.role]}:\n{message.content}"]
            sections += [f"### Input:\n{message.input}"] if message.input else []
    return pieces


def _start(tokenizer: Tokenizer) -> Any:
    return [] if tokenizer.bos is None else [tokenizer.bos]


def _end(tokenizer: Tokenizer) -> Any:
    if tokenizer.eos is None:
        raise UserError("The tokenizer has no end token to close a reply. Set eos_token in its tokenizer_config.json.")
    return [tokenizer.eos]


def _located(draft: Draft, ids: np.ndarray, offsets: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    (text,), learned = draft.pieces, np.zeros(len(ids), bool)
    for start, end in draft.replies:
        first, last = int(offsets[:, 1].searchsorted(start, "right")), int(offsets[:, 0].searchsorted(end))
        first += ids[first] in tokenizer.specials and offsets[first, 0] < start
        closing = last
        while (
            closing < len(ids) and ids[closing] not in tokenizer.specials and not text[slice(*offsets[closing])].strip()
        ):
            closing += 1
        if closing < len(ids) and ids[closing] in tokenizer.specials:
            last = closing + 1
        elif (start, end) == draft.replies[-1]:
            # This template closes a reply with nothing that generation could stop at.
            ids, learned, last = np.append(ids[:last], _end(tokenizer)), np.append(learned[:last], True), last + 1
        learned[first:last] = True
    return ids, learned


def _shared_ending(text: str, reply: str) -> int:
    """Some templates drop the reasoning at a reply's start, or space it anew."""
    if text.endswith(reply):
        return len(reply)
    letters = ((n, letter) for n, letter in enumerate(reversed(text), 1) if not letter.isspace())
    pairs = zip(letters, reversed("".join(reply.split())), strict=False)
    return max((n for (n, _), _ in takewhile(lambda pair: pair[0][1] == pair[1], pairs)), default=0)


def _marked(message: Message) -> Message:
    body = message.content.rstrip()
    return message._replace(content=body + _MARK + message.content[len(body) :])


def _render(messages: Sequence[Message], tokenizer: Tokenizer, add_generation_prompt: bool = False) -> str:
    turns = [{"role": m.role, "content": f"{m.content}\n\n{m.input}" if m.input else m.content} for m in messages]
    template = _compiled(tokenizer.template)
    try:
        return template.render(messages=turns, add_generation_prompt=add_generation_prompt, **tokenizer.named_tokens)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise TemplateRefusal(f"the tokenizer's chat template refuses the chat ({error})") from error


@cache
def _compiled(template: str) -> Any:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    # With the real date, the same data would be other tokens tomorrow.
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": date(2025, 1, 1).strftime}
    # transformers' own tag only marks text.
    plain = re.sub(
        r"(\{%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template
    )
    try:
        return sandbox.from_string(plain)
    except TemplateError as error:
        raise UserError(f"The tokenizer's chat template is not valid Jinja: {error}. Mend it.") from error
