"""Where a chat's replies lie in its rendered text, and whether the template has kept all that was said.

A reply starts where the generation prompt would end. Stock templates mark nothing, and rendering each prefix
takes quadratic time, so the chat is rendered once more with a mark at the end of each message that matters.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from ftrain.data.template import REASONING, REPLY, Chat, Message, TemplateRefusal, render
from ftrain.data.tokenizers import Tokenizer

# A noncharacter, which text does not hold and templates do not strip.
_MARK = "\ufdd0"
# SmolLM3's template reads these switches from a system message, and removes them.
_SWITCHES = re.compile(r"/(no_think|think|system_override)")
_NO_LETTERS = re.compile(r"\W+")


class Reply(NamedTuple):
    """The character range of a reply in a rendered chat."""

    start: int
    end: int
    has_calls: bool
    """Whether the reply has tool calls, in which case it continues past `end` to the token that ends the turn."""


@dataclass(frozen=True)
class Rendered:
    """A chat as text, with the ranges of the replies that the model is to learn."""

    text: str
    replies: list[Reply]


def examples_of(chat: Chat, tokenizer: Tokenizer) -> list[Rendered]:
    """Renders a chat as training examples, usually just one.

    A template may drop part of a reply, such as its reasoning, once more turns follow. Each such reply gets an example
    of its own that ends with it, and these come before the whole chat.
    """
    refusals = []
    for spell in _SPELLINGS if any(each.calls for each in chat.messages) else _SPELLINGS[:1]:
        try:
            return list(_examples(chat._replace(messages=list(map(spell, chat.messages))), tokenizer))
        except TemplateRefusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _with_null_content(message: Message) -> Message:
    return message._replace(more={**message.more, "content": None}) if not message.content else message


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [each | {"function": as_text(each["function"])} for each in message.calls]
    return _with_null_content(message._replace(more={**message.more, "tool_calls": calls})) if calls else message


_SPELLINGS: list[Callable[[Message], Message]] = [lambda message: message, _with_null_content, _with_arguments_as_text]
"""The ways to write a message with tool calls. Templates differ in which they accept, so each is tried in turn."""


def _examples(chat: Chat, tokenizer: Tokenizer) -> Iterator[Rendered]:
    whole, dropped = _located(chat, tokenizer)
    for number in dropped:
        history = [each._replace(learned=False) for each in chat.messages[:number]]
        own, still = _located(chat._replace(messages=[*history, chat.messages[number]]), tokenizer)
        if still:
            raise TemplateRefusal(f"the chat template drops or rewrites {still[number]} of message {number + 1}")
        yield own
    if whole.replies:
        yield whole


def _located(chat: Chat, tokenizer: Tokenizer) -> tuple[Rendered, dict[int, str]]:
    """Renders a chat and finds its replies. Also returns what the template dropped of replies, by message number."""
    messages, text = chat.messages, render(chat, tokenizer)
    learned = [number for number, each in enumerate(messages) if each.learned]
    require_context(chat, tokenizer, learned[-1], text)
    leading = [number - 1 for number in learned if number and messages[number - 1].role in ("user", "tool")]
    spoken = [number for number in learned if messages[number].content]
    ends = _ends(chat, tokenizer, text, [*leading, *spoken]) or _ends(chat, tokenizer, text, spoken)
    replies, dropped = [], {}
    for number, following in zip(learned, [*learned[1:], None], strict=True):
        message, end = messages[number], ends.get(number)
        own = None if end is None else end - _shared_ending(text, end, message.content.strip())
        start = _after_prompt(chat, number, tokenizer, text, ends[number - 1]) if number - 1 in ends else own
        start = start if own is None or start is None else min(start, own)
        stop = len(text) if following is None else ends.get(following - 1, len(text))
        if start is None or (message.content and end is None):
            dropped[number] = "the text"
        elif lost := _lost(message, text[start:stop]):
            dropped[number] = lost
        else:
            replies.append(Reply(start, start if end is None else end, bool(message.calls)))
    return Rendered(text, replies), dropped


def _ends(chat: Chat, tokenizer: Tokenizer, text: str, numbers: Sequence[int]) -> dict[int, int]:
    """Returns the offset in `text` at which the content of each of these messages ends.

    The result is empty if marking those ends changes what the template renders.
    """
    messages = list(chat.messages)
    for number in numbers:
        messages[number] = _marked(messages[number], f"{_MARK}{number}{_MARK}")
    parts = render(chat._replace(messages=messages), tokenizer).split(_MARK)
    ends, end = {}, 0
    for part, label in zip(parts[::2], parts[1::2], strict=False) if "".join(parts[::2]) == text else ():
        ends[int(label)] = end = end + len(part)
    return ends


def _marked(message: Message, mark: str) -> Message:
    body = (text := message.text).rstrip()
    return Message(message.role, body + mark + text[len(body) :], message.learned, None, message.more)


def _after_prompt(chat: Chat, number: int, tokenizer: Tokenizer, text: str, at: int) -> int:
    """Returns the offset at which reply `number` starts: just after its generation prompt.

    `at` is the end of the message before it. An earlier reply may lack the end of the prompt, such as a tag that opens
    the reasoning.
    """
    messages, before = chat.messages, chat.messages[number - 1]
    system = [each for each in messages[:1] if each.role == "system"]
    arguments = {name: each for name, each in chat.arguments.items() if name != "tools"}
    if before.role == "tool":
        first = next((n for n in reversed(range(number)) if messages[n].role == REPLY), 0)
        exchange = [*system, Message("user", "a"), *messages[first : number - 1], _marked(before, _MARK)]
        prompts = [render(Chat(exchange, chat.arguments), tokenizer, True).rpartition(_MARK)[2]]
    else:
        prompt = _prompt(tokenizer, system[0].content if system else "", json.dumps(arguments) if arguments else "")
        prompts = [prompt, before.text[len(before.text.rstrip()) :] + prompt]
    if whole := [each for each in prompts if text.startswith(each, at)]:
        return at + len(whole[-1])
    shared, prompt = max((sum(takewhile(bool, map(eq, each, text[at : at + len(each)]))), each) for each in prompts)
    if prompt[shared:].strip() and number == len(messages) - 1:
        raise TemplateRefusal(
            f"the chat template prompts the model with {prompt[shared:]!r:.60}, which its text for message "
            f"{number + 1} lacks"
        )
    return at + shared


@lru_cache(maxsize=256)
def _prompt(tokenizer: Tokenizer, system: str, arguments: str) -> str:
    """Returns the text that the template puts after a user's message to ask for a reply."""
    messages = [*[Message("system", system)] * bool(system), Message("user", f"a{_MARK}")]
    return render(Chat(messages, json.loads(arguments or "{}")), tokenizer, True).rpartition(_MARK)[2]


def _shared_ending(text: str, end: int, reply: str) -> int:
    """Returns the length of the text before `end` that matches the end of `reply`, ignoring whitespace.

    Some templates drop the reasoning at the start of a reply, or change its spacing.
    """
    if text.endswith(reply, 0, end):
        return len(reply)
    letters = ((end - at, text[at]) for at in reversed(range(end)) if not text[at].isspace())
    pairs = zip(letters, reversed("".join(reply.split())), strict=False)
    return max((n for (n, _), _ in takewhile(lambda pair: pair[0][1] == pair[1], pairs)), default=0)


def require_context(chat: Chat, tokenizer: Tokenizer, last: int, text: str) -> None:
    """Raises if the template drops the tools, or part of a message before message `last`.

    It may drop the reasoning of earlier replies, as it does when the model is prompted.
    """
    at = 0
    for number, message in enumerate(chat.messages[:last]):
        said = _SWITCHES.sub("", message.text) if message.role == "system" else message.text
        if message.role == REPLY:
            lost = not message.learned and not _has_all(text, _texts(message.calls)) and "the tool calls"
        elif (found := text.find(said.strip(), at)) >= 0:
            at, lost = found, False
        else:
            lost = not _has_all(text, [said]) and "the text"
        if lost:
            raise TemplateRefusal(f"the chat template drops or rewrites {lost} of message {number + 1}")
    names = [each.get("function", each).get("name") or "" for each in chat.arguments.get("tools") or ()]
    if not all(name in text for name in names) or (names and "tools" not in str(tokenizer.template)):
        raise TemplateRefusal("the chat template drops the tools")


def _lost(message: Message, text: str) -> str | None:
    if not _has_all(text, [message.content]):
        return "the text"
    if not message.more:
        return None
    if not _has_all(text, [message.more.get(REASONING[0], "")]):
        return "the reasoning"
    return None if _has_all(text, _texts(message.calls)) else "the tool calls"


def _texts(calls: Sequence[dict[str, Any]]) -> Iterator[str]:
    for function in (each["function"] for each in calls):
        given = function["arguments"]
        yield function["name"]
        yield from (each for each in (given.values() if isinstance(given, dict) else ()) if isinstance(each, str))


def _has_all(text: str, sayings: Iterable[str]) -> bool:
    """Returns whether `text` contains all of `sayings`, plain or JSON-escaped, comparing only letters and digits."""
    if not (missing := [each for each in sayings if each.strip() not in text]):
        return True
    letters = _NO_LETTERS.sub("", text)

    def spellings(said: str) -> tuple[str, ...]:
        return said, json.dumps(said, ensure_ascii=False), json.dumps(said), repr(said)

    return all(any(_NO_LETTERS.sub("", each) in letters for each in spellings(said)) for said in missing)
