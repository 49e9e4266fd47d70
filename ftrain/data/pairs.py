"""Preference pairs: from a record to two chats with one prompt, and from their tokens to one example."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from ftrain.core.model import IGNORED
from ftrain.data.chat import Encoded
from ftrain.data.formats.record import Record
from ftrain.data.messages import arguments_of, prompt_of, turns_of
from ftrain.data.template import REPLY, Chat, Message
from ftrain.data.values import Unusable, from_cell
from ftrain.objectives.preferences import CHOSEN, PROMPT, REJECTED

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_WHOLE_WORDS = re.compile(r".*\s", re.DOTALL)
_ASKING = ("messages", "instruction", "prompt")


def pair_of(record: Record, values: Mapping[str, Any]) -> tuple[Chat, Chat, list[str]]:
    """Returns the two chats, in which only the replies are learned, and the roles of any values left unused."""
    sides = [_side(record, role, values[role]) for role in ("chosen", "rejected")]
    asking = [role for role in _ASKING if role in values]
    if are_whole := any(side[0].role != REPLY for side in sides):
        # Sets that hold whole chats often repeat the prompt, or the chosen chat, in a column of its own.
        said = {each.content.strip() for each in sides[0]}
        unused = [r for r in asking if not {m.content.strip() for m in prompt_of(record, {r: values[r]})[0]} <= said]
    else:
        unused = asking[1:]
    lead = {role: x for role, x in values.items() if role not in asking[0 if are_whole else 1 :]}
    prompt, more = prompt_of(record, lead)
    if are_whole and prompt and prompt[0].role == sides[0][0].role == "system":
        more += ["system"] * (prompt.pop(0).content != sides[0][0].content)
    if not are_whole and len(prompt) > len(sides[0]) and _plain(prompt[-len(sides[0]) :]) == _plain(sides[0]):
        del prompt[-len(sides[0]) :]
    if not prompt and not are_whole:
        prompt, sides = _split_off_prompt(sides)
    chosen, rejected = ([*prompt, *side] for side in sides)
    shared = _shared_length(_plain(chosen), _plain(rejected))
    if shared == len(chosen) == len(rejected):
        raise Unusable("two equal replies")
    if shared in (len(chosen), len(rejected)):
        raise Unusable("no reply on one side")
    if {chosen[shared].role, rejected[shared].role} != {REPLY} or not shared:
        raise Unusable("no prompt that both sides share")
    if not all(any(each.learned for each in side[shared:]) for side in (chosen, rejected)):
        raise Unusable("a reply that is marked as not to be learned")
    first, second = (
        Chat([*_plain(side[:shared]), *side[shared:]], arguments_of(record, values)) for side in (chosen, rejected)
    )
    return first, second, [*unused, *more]


def _side(record: Record, role: str, value: Any) -> list[Message]:
    """Reads a reply, a message, a list of messages, or a transcript as Anthropic's hh-rlhf has them."""
    if isinstance(value, str) and (parts := _SPEAKER.split(value))[:2] == ["", "Human"]:
        value = [
            {"role": speaker, "content": text.strip()} for speaker, text in zip(parts[1::2], parts[2::2], strict=True)
        ]
    elif isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        # A table holds messages as JSON, but a reply may well be JSON too.
        parsed = from_cell(value)
        turns = parsed if isinstance(parsed, list) else [parsed]
        value = turns if turns and all(isinstance(t, dict) and t.keys() & {"role", "from"} for t in turns) else value
    return turns_of(record, role, [value] if isinstance(value, dict) else value, REPLY, True)


def _split_off_prompt(sides: Sequence[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Takes the words with which two bare texts both begin for their prompt."""
    texts = [side[0].content for side in sides]
    start = (_WHOLE_WORDS.match(texts[0][: _shared_length(*texts)]) or [""])[0] if texts[0] != texts[1] else ""
    if not start.strip() or not all(text[len(start) :] for text in texts):
        return [], list(sides)
    replies = [[side[0]._replace(content=side[0].content[len(start) :]), *side[1:]] for side in sides]
    return [Message("user", start.rstrip())], replies


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _plain(messages: Sequence[Message]) -> list[Message]:
    return [each._replace(learned=False) for each in messages]


def joined(chosen: Encoded, rejected: Encoded) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the inputs, targets and branches of one example: the shared tokens, and then each reply.

    Both replies begin with the prompt's last token, since that has a different target in each.
    """
    (first, _), (second, _) = chosen, rejected
    differing = np.flatnonzero(first[: len(second)] != second[: len(first)])
    start = max(0, min(*differing[:1], *(int(learned.argmax()) for _, learned in (chosen, rejected))) - 1)
    inputs, targets = [first[:start]], [np.full(start, IGNORED)]
    for ids, learned in (chosen, rejected):
        last = np.flatnonzero(learned)[-1]
        inputs.append(ids[start:last])
        targets.append(np.where(learned, ids, IGNORED)[start + 1 : last + 1])
    branches = np.repeat([PROMPT, CHOSEN, REJECTED], [len(each) for each in inputs])
    return np.concatenate(inputs), np.concatenate(targets), branches
