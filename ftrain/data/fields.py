"""From a file's records to checked values: a text, a conversation, tokens, or a text and its class."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np

from ftrain.core.model import IGNORED
from ftrain.data.chat import REPLY, Message
from ftrain.data.columns import Columns, Form, Match, lacking
from ftrain.data.formats.reading import Reader, unknown_columns
from ftrain.data.formats.record import Record

_DECIMAL = re.compile(r"-?\d{1,9}([.,]\d{1,2}|\.\d+|(\.\d+)?[eE][-+]?0?\d)")
_FORMS = {"stream": "a plain document", "examples": "an example with a reply", "classes": "a text with a label"}
_SPEAKERS = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((REPLY, "gpt", "chatgpt", "model", "bot"), REPLY),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


@dataclass(slots=True)
class Item:
    """One of `text`, `messages` and `tokens` is set."""

    record: Record
    form: Form
    text: str | None = None
    label: str | None = None
    messages: list[Message] | None = None
    tokens: np.ndarray | None = None
    labels: np.ndarray | None = None


def items(records: Iterable[Record], columns: Columns) -> Iterator[Item]:
    """An empty field is an absent one, and an empty record or text is passed over."""
    match = lru_cache(maxsize=256)(columns.match)
    for record in records:
        filled = tuple([name for name, value in record.fields.items() if not _is_empty(value)])
        if not filled:
            continue
        names = tuple(record.fields)
        if type(record.fields.get("tokens")) is int:
            # A count of them, as many corpora have.
            filled, names = (tuple(name for name in each if name != "tokens") for each in (filled, names))
        found, declared = match(filled), match(names)
        if found and declared and found[0].form == declared[0].form:
            yield _item(record, found)
        elif not declared or declared[0].form != "stream":
            raise _incomplete(record, filled, columns, declared)


def items_of_form(form: Form, reader: Reader, raw: IO[bytes]) -> Iterator[Item]:
    for item in items(reader.records(raw), reader.columns):
        if item.form != form:
            raise item.record.fault(
                f"the record is {_FORMS[item.form]}, but the source's first is {_FORMS[form]}. "
                "Give all the same columns."
            )
        yield item


def _incomplete(record: Record, filled: tuple[str, ...], columns: Columns, declared: Match | None) -> Exception:
    partial = [each for each in columns.partial_matches(filled) if not declared or each[0] == declared[0]]
    nearest = max(partial, key=lambda each: len(each[0].needs) - len(lacking(each)), default=None)
    if nearest is None or (not declared and len(lacking(nearest)) == len(nearest[0].needs)):
        return record.fault(unknown_columns(list(record.fields), columns))
    missing = " and no ".join(columns.chosen.get(role, role) for role in lacking(nearest))
    return record.fault(
        f"the record has no {missing}. Fill it in, name its column in data.columns, or remove the record."
    )


def _item(record: Record, match: Match) -> Item:
    kind, values = match[0], {role: record.fields[name] for role, name in match[1].items()}
    if "text" in values:
        label = _label(record, values["label"]) if "label" in values else None
        return Item(record, kind.form, _text(record, "text", values["text"]), label)
    if "tokens" in values:
        return _tokenized(record, kind.form, values)
    messages = _turns(record, "system", values["system"], "system", False) if "system" in values else []
    if "messages" in values:
        own = _messages(record, values["messages"], True)
        messages = own if own[0].role == "system" else messages + own
    elif "instruction" in values:
        asked = [_text(record, role, values[role]) for role in ("instruction", "input") if role in values]
        messages += [Message("user", asked[0], False, *asked[1:])]
        messages += [Message(REPLY, _text(record, "output", values["output"]), True)]
    else:
        messages += _turns(record, "prompt", values["prompt"], "user", False)
        if "input" in values:
            messages[-1] = messages[-1]._replace(input=_text(record, "input", values["input"]))
        messages += _turns(record, "completion", values["completion"], REPLY, True)
    if not any(message.learned for message in messages):
        raise record.fault("the chat has no reply from the assistant, so nothing to learn. Add one, or remove it.")
    return Item(record, kind.form, messages=messages)


def _turns(record: Record, role: str, value: Any, speaker: str, learned: bool) -> list[Message]:
    if isinstance(value, list):
        return _messages(record, value, learned)
    return [Message(speaker, _text(record, role, value), learned)]


def _messages(record: Record, value: Any, learned: bool) -> list[Message]:
    turns = _from_cell(value)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise record.fault('the messages must be a list like [{"role": "user", "content": "..."}].')
    messages = []
    for number, turn in enumerate(turns, 1):
        turn = {name.lower(): each for name, each in turn.items() if not _is_empty(each)}
        speaker, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if not (role := _SPEAKERS.get(str(speaker).strip().lower())):
            raise record.fault(f"message {number} has the role {speaker!r:.40}. Use system, user, assistant or tool.")
        if turn.keys() & {"tool_calls", "function_call"}:
            raise record.fault(
                f"message {number} has tool calls, which ftrain does not render. Put them in its content."
            )
        if content is None and role == "system":
            continue
        if content is None:
            raise record.fault(f"message {number} has no content. Fill it in, or remove it.")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(_text(record, "content", part["text"]) for part in content)
        is_learned = learned and role == REPLY and turn.get("weight") != 0
        messages.append(Message(role, _text(record, f"message {number}", content), is_learned))
    if not messages:
        raise record.fault("the chat has no messages. Remove it.")
    return messages


def _tokenized(record: Record, form: Form, values: dict[str, Any]) -> Item:
    arrays = {role: _integers(record, role, value) for role, value in values.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{len(array)} {role}" for role, array in arrays.items())
        raise record.fault(f"the record has {lengths}. Make them equally long, with the labels unshifted.")
    if "attention_mask" in arrays:
        kept = arrays.pop("attention_mask") != 0
        arrays = {role: array[kept] for role, array in arrays.items()}
    for role, array in arrays.items():
        wrong = array[((array < 0) | (array >= 1 << 31)) & ((array != IGNORED) | (role == "tokens"))]
        if len(wrong):
            raise record.fault(f"its {role} hold {wrong[0]}, which is no token id. Only labels may be {IGNORED}.")
    return Item(record, form, tokens=arrays["tokens"], labels=arrays.get("labels"))


def _integers(record: Record, role: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(_from_cell(value))
    except ValueError:
        array = np.empty(0)
    if array.ndim != 1 or array.dtype.kind not in "iub":
        raise record.fault(
            f"its {role} must be a list of integers. If the column means something else, set data.columns."
        )
    return array.astype(np.int64)


def _from_cell(value: Any) -> Any:
    """A table can hold a list only as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(record: Record, role: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise record.fault(f"its {role} is a {type(value).__name__}, not text. Mend it, or set data.columns.")
    text = str(value)
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise record.fault(f"its {role} holds half of a surrogate pair, which is no character. Mend it.") from None
    return text


def _label(record: Record, value: Any) -> str:
    name = unicodedata.normalize("NFKC", _text(record, "label", value)).strip()
    # A spreadsheet or a data frame may have made 1 into 1.0, 1,0 or 1e+00.
    number = float(name.replace(",", ".")) if _DECIMAL.fullmatch(name) else 0.5
    return str(int(number)) if number.is_integer() else name


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return len(value) == 0 if isinstance(value, list | np.ndarray) else value is None or value != value
