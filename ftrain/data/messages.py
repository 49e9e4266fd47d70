"""Builds a chat from a record's columns, in the formats of OpenAI, ShareGPT and Alpaca."""

import json
from collections.abc import Mapping
from typing import Any

from ftrain.data.formats.record import Record
from ftrain.data.template import REASONING, REPLY, Chat, Message
from ftrain.data.values import Unusable, as_text, from_cell, is_empty

_CALL = "function_call"
_SPEAKERS = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((REPLY, "gpt", "chatgpt", "model", "bot", _CALL), REPLY),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_OWN = {"role", "from", "content", "value"}
_LEARN = {"weight", "train", "training", "train_on_turn", "trainable", "loss", "loss_mask", "label"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def chat_of(record: Record, values: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    """Returns a record's chat, and the roles of any values that it did not use.

    `values` holds the record's non-empty columns, keyed by their roles in `columns.ROLES`.
    """
    messages, unused = prompt_of(record, values)
    for role in ("output", "completion"):
        messages += turns_of(record, role, values[role], REPLY, True) if role in values else []
    if not any(message.role == REPLY for message in messages):
        raise Unusable("no reply")
    # KTO datasets mark a bad reply with the label false.
    if (verdict := str(values.get("label", "true")).strip().lower()) == "false":
        messages = [each._replace(learned=False) for each in messages]
    if _TRUTHS.get(verdict) is False and verdict != "false":
        raise record.fault("its label is 0. Write false for a reply not to learn, or list the column in data.ignore.")
    unused += ["label"] * (verdict not in ("true", "false"))
    return Chat(messages, arguments_of(record, values)), unused


def prompt_of(record: Record, values: Mapping[str, Any]) -> tuple[list[Message], list[str]]:
    """Returns a record's messages without those of its reply columns, and the roles of any values left unused."""
    messages, unused = turns_of(record, "system", values["system"], "system", False) if "system" in values else [], []
    messages += _history(record, values["history"]) if "history" in values else []
    if "messages" in values:
        own = _messages(record, values["messages"], True)
        if "system" in values and own[0].role == "system":
            unused += ["system"] * (messages.pop(0).content != own[0].content)
        return messages + own, unused
    if "instruction" in values:
        messages += [Message("user", as_text(record, "instruction", values["instruction"]))]
    elif "prompt" in values:
        messages += turns_of(record, "prompt", values["prompt"], "user", False)
    if "input" in values and values.keys() & {"instruction", "prompt"}:
        messages[-1] = messages[-1]._replace(input=as_text(record, "input", values["input"]))
    elif "input" in values:
        messages += turns_of(record, "input", values["input"], "user", False)
    return messages, unused


def arguments_of(record: Record, values: Mapping[str, Any]) -> dict[str, Any]:
    arguments, tools = from_cell(values.get("template_arguments", {})), from_cell(values.get("tools", []))
    if not isinstance(arguments, dict):
        raise record.fault('its template arguments must be an object, like {"enable_thinking": false}.')
    if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
        raise record.fault('its tools must be a list like [{"type": "function", "function": {"name": "..."}}].')
    wrapped = [each if "function" in each else {"type": "function", "function": each} for each in tools]
    return arguments | ({"tools": wrapped} if tools else {})


def _history(record: Record, value: Any) -> list[Message]:
    if isinstance(turns := from_cell(value), list) and all(isinstance(t, list) and len(t) == 2 for t in turns):
        turns = [
            {"role": role, "content": text} for pair in turns for role, text in zip(("user", REPLY), pair, strict=True)
        ]
    return _messages(record, turns, True) if turns else []


def turns_of(record: Record, role: str, value: Any, speaker: str, learned: bool) -> list[Message]:
    if isinstance(value, list):
        return _messages(record, value, learned)
    return [Message(speaker, as_text(record, role, value), learned)]


def _messages(record: Record, value: Any, learned: bool) -> list[Message]:
    turns = from_cell(value)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise record.fault('the messages must be a list like [{"role": "user", "content": "..."}].')
    every = (_message(record, f"message {number}", turn, learned) for number, turn in enumerate(turns, 1))
    if not (messages := [each for each in every if each.content or each.role != "system"]):
        raise Unusable("no messages")
    return messages


def _message(record: Record, name: str, given: Mapping[str, Any], learned: bool) -> Message:
    role, content = given.get("role"), given.get("content")
    if len(given) == 2 and role in ("user", REPLY) and isinstance(content, str) and content.strip():
        # A fast path: nearly all messages have only a role and a text.
        return Message(role, as_text(record, name, content), learned and role == REPLY)
    turn = {key.lower(): each for key, each in given.items() if not is_empty(each)}
    speaker, content = (
        str(turn.get("role", turn.get("from"))).strip().lower(),
        turn.get("content", turn.get("value", "")),
    )
    if not (role := _SPEAKERS.get(speaker)):
        raise record.fault(f"{name} has the role {speaker!r:.40}. Use system, user, assistant or tool.")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(as_text(record, "content", part["text"]) for part in content)
    if role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    more = {key: each for key, each in turn.items() if key not in _OWN}
    if speaker == _CALL:
        content, more["tool_calls"] = "", content
    if more:
        learned &= _is_to_be_learned(record, name, more)
        if calls := more.pop("tool_calls", None) or more.pop(_CALL, None):
            more["tool_calls"] = _calls(record, name, calls)
        if thought := next((more[key] for key in REASONING if key in more), None):
            more |= dict.fromkeys(REASONING, as_text(record, f"{name}'s reasoning", thought))
    if content == "" and "tool_calls" not in more and role in ("user", REPLY):
        raise Unusable("a blank reply" if role == REPLY else "a blank message")
    return Message(role, as_text(record, name, content), learned and role == REPLY, None, more)


def _is_to_be_learned(record: Record, name: str, more: dict[str, Any]) -> bool:
    """Returns whether a message's flags, such as `weight`, allow training on it, and removes them from `more`."""
    marks = {key: _TRUTHS.get(str(more[key]).lower()) for key in more.keys() & {*_LEARN, "mask"}}
    for key, mark in marks.items():
        if mark is None and key in ("weight", "train", "loss"):
            raise record.fault(f"{name} has the {key} {more[key]!r:.40}. A reply is learned or not, so give 1 or 0.")
        if mark is not None:
            del more[key]
    return not any(mark is (key == "mask") for key, mark in marks.items())


def _calls(record: Record, name: str, value: Any) -> list[dict[str, Any]]:
    """Returns tool calls in the form that transformers expects: each has a `function` whose arguments are a dict."""
    calls = []
    for call in given if isinstance(given := from_cell(value), list) else [given]:
        call = call if isinstance(call, dict) and "function" in call else {"type": "function", "function": call}
        function = call["function"] if isinstance(call["function"], dict) else {}
        key = next((key for key in _ARGUMENTS if key in function), None)
        arguments = from_cell(function[key] or {}) if key else {} if function.keys() <= {"name", "id", "type"} else None
        if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
            raise record.fault(f'{name} has a tool call that is not like {{"name": "...", "arguments": {{...}}}}.')
        calls.append(call | {"function": {k: x for k, x in function.items() if k != key} | {"arguments": arguments}})
    return calls
