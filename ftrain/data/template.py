"""Chats, and a tokenizer's Jinja template that makes text of them, as transformers does."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

from ftrain.core.errors import UserError
from ftrain.data.tokenizers import Tokenizer

REPLY = "assistant"
REASONING = ("reasoning_content", "thinking", "reasoning")

_OF_DICTS = frozenset(dir(dict))
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Message(NamedTuple):
    role: str
    content: str
    learned: bool = False
    input: str | None = None
    """Alpaca's: what the instruction is about."""
    more: Mapping[str, Any] = _NOTHING
    """Its other keys, such as `tool_calls`."""

    @property
    def text(self) -> str:
        return f"{self.content}\n\n{self.input}" if self.input else self.content

    @property
    def calls(self) -> Sequence[dict[str, Any]]:
        return self.more.get("tool_calls", ())


class Chat(NamedTuple):
    messages: Sequence[Message]
    arguments: Mapping[str, Any] = _NOTHING
    """For the template, such as `tools`."""


class TemplateRefusal(UserError):
    pass


def render(chat: Chat, tokenizer: Tokenizer, asks_for_reply: bool = False) -> str:
    turns = [{"role": each.role, "content": each.text, **each.more} for each in chat.messages]
    template, given = _compiled(tokenizer.template), {"tools": None, "documents": None, **tokenizer.named_tokens}
    try:
        return template.render({**given, **chat.arguments, "messages": turns, "add_generation_prompt": asks_for_reply})
    except Exception as error:  # A template is a program, and can fail in any way.
        raise TemplateRefusal(f"the chat template refuses the chat ({error})") from error


def with_defaults(template: str | None, arguments: Mapping[str, Any]) -> str | None:
    """The arguments become part of the template, so that generation and an export have them too."""
    for name, value in arguments.items():
        if not name.isidentifier() or not re.search(rf"\b{name}\b", template or ""):
            raise UserError(f"data.template_arguments has {name}, which the chat template does not read. Remove it.")
        template = f"{{% set {name} = {name} | default({json.dumps(value, ensure_ascii=False)}) %}}\n{template}"
    return template


@cache
def _compiled(template: str) -> Any:
    from jinja2 import TemplateError
    from jinja2.runtime import LoopContext
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    class Sandbox(ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            """Nearly all lookups are of a message's keys or a loop's place, which need none of the slow checks."""
            if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
                return getattr(obj, attribute)
            is_key = type(obj) is dict and attribute in obj and attribute not in _OF_DICTS
            return obj[attribute] if is_key else super().getattr(obj, attribute)

        def make_globals(self, d: Any) -> Any:
            """Jinja's own ChainMap is slow to copy, which each rendering does."""
            return dict(self.globals)

    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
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
        raise UserError(f"The chat template is not valid Jinja: {error}. Mend it.") from error
