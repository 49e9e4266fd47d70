"""Tokenizes a conversation, and marks the tokens that the model is to learn: each reply, and the token that ends it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ftrain.core.errors import UserError
from ftrain.data.replies import Rendered, Reply, examples_of, require_context
from ftrain.data.template import REASONING, REPLY, Chat, Message, TemplateRefusal, render
from ftrain.data.tokenizers import Tokenizer

_HEADINGS = {"system": "System", "user": "Instruction", "tool": "Input"}

HEADINGS_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{% if m.role == 'assistant' %}{{ '### Response:' + m.content + eos_token }}"
    f"{{% else %}}{{{{ '### ' + {_HEADINGS}[m.role] + ':\\n' + m.content }}}}{{% endif %}}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\\n\\n### Response:' }}{% endif %}"
)
"""The Alpaca-style format that we use when there is no chat template, as a template to export with the model."""

Encoded = tuple[np.ndarray, np.ndarray]
"""An example's token ids, and a mask of those that the model learns."""


def draft(chat: Chat, tokenizer: Tokenizer) -> list[Rendered] | list[str]:
    """Returns a chat's examples as rendered text, ready for `encode_chats`.

    Without a chat template there is one example, which is returned as pieces to be tokenized separately.
    """
    if tokenizer.template is not None:
        return examples_of(chat, tokenizer)
    if chat.arguments or any(each.calls or REASONING[0] in each.more for each in chat.messages):
        raise TemplateRefusal("the chat has tools or reasoning, and the tokenizer has no chat template to show them")
    return _with_headings(chat.messages)[:-1]


def encode_chats(chats: Sequence[Chat], drafts: Sequence[Any], tokenizer: Tokenizer) -> list[list[Encoded]]:
    """Tokenizes the chats' drafts, and returns a list of encoded examples for each chat."""
    if tokenizer.template is not None:
        found = iter(tokenizer.locate([each.text for examples in drafts for each in examples]))
        return [[_located(each, *next(found), tokenizer) for each in examples] for examples in drafts]
    pieces, encoded = iter(tokenizer.encode_all([piece for each in drafts for piece in each])), []
    for chat in chats:
        parts = [(_start(tokenizer), False)]
        for reply in (message for message in chat.messages if message.role == REPLY):
            parts += [(next(pieces), False), (next(pieces), reply.learned), (_end(tokenizer), reply.learned)]
        ids = np.concatenate([np.asarray(part, np.int64) for part, _ in parts])
        encoded.append([(ids, np.repeat([learned for _, learned in parts], [len(part) for part, _ in parts]))])
    return encoded


def encode_question(chat: str | Chat, tokenizer: Tokenizer) -> list[int]:
    """Returns the ids up to where the next reply begins. A text is taken for a user's first message."""
    chat = Chat([Message("user", chat)]) if isinstance(chat, str) else chat
    if tokenizer.template is not None:
        text = render(chat, tokenizer, asks_for_reply=True)
        require_context(chat, tokenizer, len(chat.messages), text)
        return tokenizer.encode_all([text])[0].tolist()
    *earlier, last = tokenizer.encode_all(_with_headings(chat.messages))
    ids = [id for number, piece in enumerate(earlier) for id in (*piece.tolist(), *_end(tokenizer) * (number % 2))]
    return [*_start(tokenizer), *ids, *last.tolist()]


@lru_cache(maxsize=8)
def end_of_reply(tokenizer: Tokenizer) -> int:
    """Returns the id of the token that ends a reply under the tokenizer's chat template."""
    if tokenizer.template is None:
        return _end(tokenizer)[0]
    text = render(Chat([Message("user", "a"), Message(REPLY, "Done")]), tokenizer)
    rendered = Rendered(text, [Reply(start := text.rfind("Done"), start + len("Done"), False)])
    ids, learned = _located(rendered, *tokenizer.locate([text])[0], tokenizer)
    return int(ids[learned][-1])


def _with_headings(messages: Sequence[Message]) -> list[str]:
    """Returns a chat in Alpaca-style pieces: prompts and replies in turn, and last, the prompt for one more reply."""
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


def _located(rendered: Rendered, ids: np.ndarray, offsets: np.ndarray, tokenizer: Tokenizer) -> Encoded:
    text, specials, learned = rendered.text, tokenizer.specials, np.zeros(len(ids), bool)
    starts, ends = offsets.T.copy()
    for reply in rendered.replies:
        first, last = int(ends.searchsorted(reply.start, "right")), int(starts.searchsorted(reply.end))
        first += bool(starts[first] < reply.start) and ids.item(first) in specials
        closing = last
        if reply.has_calls:
            enders = (end_of_reply(tokenizer), tokenizer.eos)
            last = closing = next((at for at in range(last, len(ids)) if ids[at] in enders), -1)
            if closing < 0:
                raise UserError("The chat template closes a tool call with no end token. Set data.template to another.")
        while (
            closing < len(ids)
            and ids.item(closing) not in specials
            and not text[starts[closing] : ends[closing]].strip()
        ):
            closing += 1
        if closing < len(ids) and ids.item(closing) in specials:
            last = closing + 1
        elif reply == rendered.replies[-1]:
            # This template closes a reply with nothing that generation could stop at.
            ids, learned, last = np.append(ids[:last], _end(tokenizer)), np.append(learned[:last], True), last + 1
        learned[first:last] = True
    return ids, learned
