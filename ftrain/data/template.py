"""Chats, and their rendering as text by a tokenizer's Jinja template, as transformers does it."""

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
    """One turn of a chat. `learned` says whether the model is trained on it."""

    role: str
    content: str
    learned: bool = False
    input: str | None = None
    """Alpaca's `input` field: the text that the instruction is about."""
    more: Mapping[str, Any] = _NOTHING
    """The message's other keys, such as `tool_calls`."""

    @property
    def text(self) -> str:
        return f"{self.content}\n\n{self.input}" if self.input else self.content

    @property
    def calls(self) -> Sequence[dict[str, Any]]:
        return self.more.get("tool_calls", ())


class Chat(NamedTuple):
    """A conversation, with any arguments for its chat template."""

    messages: Sequence[Message]
    arguments: Mapping[str, Any] = _NOTHING
    """The extra variables that the template is given, such as `tools`."""


class TemplateRefusal(UserError):
    """Raised when a chat template fails on a chat, or cannot show all of it."""


def render(chat: Chat, tokenizer: Tokenizer, asks_for_reply: bool = False) -> str:
    """Returns a chat as text under the tokenizer's template. `asks_for_reply` adds the generation prompt."""
    turns = [{"role": each.role, "content": each.text, **each.more} for each in chat.messages]
    template, given = _compiled(tokenizer.template), {"tools": None, "documents": None, **tokenizer.named_tokens}
    try:
        return template.render({**given, **chat.arguments, "messages": turns, "add_generation_prompt": asks_for_reply})
    except Exception as error:  # A template is a program, and can fail in any way.
        raise TemplateRefusal(f"the chat template refuses the chat ({error})") from error


def with_defaults(template: str | None, arguments: Mapping[str, Any]) -> str | None:
    """Returns the template with `arguments` written into it as defaults, so that generation and exports have them."""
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
        """Jinja's immutable sandbox, with shortcuts that speed up rendering."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            """Skips the slow safety checks for message keys and loop counters, which are nearly all lookups."""
            if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
                return getattr(obj, attribute)
            is_key = type(obj) is dict and attribute in obj and attribute not in _OF_DICTS
            return obj[attribute] if is_key else super().getattr(obj, attribute)

        def make_globals(self, d: Any) -> Any:
            """Returns the globals as a plain dict, since each rendering copies them and a ChainMap copies slowly."""
            return dict(self.globals)

    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    # The date is fixed, or the same data would give different tokens tomorrow.
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": date(2025, 1, 1).strftime}
    # transformers' {% generation %} tag only marks text, so a condition that is always true replaces it.
    plain = re.sub(
        r"(\{%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template
    )
    try:
        return sandbox.from_string(plain)
    except TemplateError as error:
        raise UserError(f"The chat template is not valid Jinja: {error}. Mend it.") from error
