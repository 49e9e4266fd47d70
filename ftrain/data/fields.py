"""Turns a file's records into checked values: a text, a conversation, tokens, or a text and its class."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import IO, Any

import numpy as np

from ftrain.core.model import IGNORED
from ftrain.data.columns import Columns, Form, Match, lacking
from ftrain.data.findings import Findings
from ftrain.data.formats.reading import Reader, unknown_columns
from ftrain.data.formats.record import Record
from ftrain.data.messages import chat_of
from ftrain.data.pairs import pair_of
from ftrain.data.template import Chat
from ftrain.data.values import Unusable, as_text, from_cell, is_empty

_DECIMAL = re.compile(r"-?\d{1,9}([.,]\d{1,2}|\.\d+|(\.\d+)?[eE][-+]?0?\d)")
_FORMS = {
    "pairs": "a preference pair",
    "stream": "a plain document",
    "examples": "an example with a reply",
    "classes": "a text with a label",
}


@dataclass(slots=True)
class Item:
    """The checked content of a record. One of `text`, `chat`, `tokens` and `lack` is set."""

    record: Record
    form: Form
    text: str | None = None
    label: str | None = None
    second_text: str | None = None
    chat: Chat | None = None
    rejected: Chat | None = None
    """The worse chat of a preference pair, whose better one is `chat`."""
    tokens: np.ndarray | None = None
    labels: np.ndarray | None = None
    lack: str | None = None
    """The reason that the record cannot be used, such as "no label"."""
    unread: tuple[str, ...] = ()
    """The names of the record's columns that were not used."""

    @property
    def texts(self) -> list[str]:
        if self.chat:
            return [each.text for chat in (self.chat, self.rejected) if chat for each in chat.messages]
        return [self.text or "", self.second_text or ""]


def items(records: Iterable[Record], columns: Columns) -> Iterator[Item]:
    """Yields an item for each record. An empty field counts as absent, and empty records and documents are skipped."""

    @lru_cache(maxsize=256)
    def read_as(filled: tuple[str, ...], names: tuple[str, ...]) -> tuple[Match | None, Match | None, tuple[str, ...]]:
        found = columns.match(filled)
        return found, columns.match(names), tuple(name for name in filled if found and name not in found[1].values())

    for record in records:
        filled = tuple([name for name, value in record.fields.items() if not is_empty(value)])
        if not filled:
            continue
        names = tuple(record.fields)
        if type(record.fields.get("tokens")) is int:
            # Many corpora have a "tokens" column that holds a count, not token ids.
            filled, names = (tuple(name for name in each if name != "tokens") for each in (filled, names))
        found, declared, unread = read_as(filled, names)
        if found and declared and found[0].form == declared[0].form:
            try:
                yield _item(record, found, unread + record.unread)
            except Unusable as lack:
                yield Item(record, found[0].form, lack=str(lack))
        elif not declared and columns.classify and columns.match((*names, columns.chosen.get("label", "label"))):
            yield Item(record, "classes", lack="no label")
        elif not declared:
            raise _incomplete(record, filled, columns)
        elif declared[0].form != "stream":
            blank = [declared[1][role] for role in declared[0].needs if declared[1][role] not in filled]
            yield Item(record, declared[0].form, lack=f"no {' and no '.join(blank)}")


def items_of_form(form: Form, reader: Reader, raw: IO[bytes], findings: Findings) -> Iterator[Item]:
    """Yields a file's usable items, and reports every item to `findings`. Raises for a record of another form."""
    for item in items(reader.records(raw), reader.columns):
        if (form, item.form) == ("classes", "stream"):
            item.lack = "no label"
        elif item.form != form:
            raise item.record.fault(
                f"the record is {_FORMS[item.form]}, but the source's first is {_FORMS[form]}. "
                "Give all the same columns."
            )
        unread = (*item.unread, *findings.unread_in(item.chat)) if item.chat else item.unread
        findings.add(item.record, item.lack, unread, item.texts)
        if not item.lack:
            yield item


def _incomplete(record: Record, filled: tuple[str, ...], columns: Columns) -> Exception:
    nearest = max(
        columns.partial_matches(filled),
        key=lambda m: (len(m[0].needs) - len(lacking(m)), -len(lacking(m))),
        default=None,
    )
    if nearest is None or len(lacking(nearest)) == len(nearest[0].needs):
        return record.fault(unknown_columns(list(record.fields), columns))
    missing = " and no ".join(columns.chosen.get(role, role) for role in lacking(nearest))
    return record.fault(
        f"the record has no {missing}. Fill it in, name its column in data.columns, or remove the record."
    )


def _item(record: Record, match: Match, unread: tuple[str, ...]) -> Item:
    kind, values = match[0], {role: record.fields[name] for role, name in match[1].items()}
    if texts := [as_text(record, role, values[role]) for role in ("text", "text_a", "text_b") if role in values]:
        label = _label(record, values["label"]) if "label" in values else None
        return Item(record, kind.form, texts[0], label, texts[1] if texts[1:] else None, unread=unread)
    if "tokens" in values:
        return replace(_tokenized(record, kind.form, values), unread=unread)
    if kind.form == "pairs":
        chat, rejected, unused = pair_of(record, values)
    else:
        (chat, unused), rejected = chat_of(record, values), None
    return Item(record, kind.form, chat=chat, rejected=rejected, unread=(*unread, *map(match[1].__getitem__, unused)))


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
        array = np.asarray(from_cell(value))
    except ValueError:
        array = np.empty(0)
    if array.ndim != 1 or array.dtype.kind not in "iub":
        raise record.fault(
            f"its {role} must be a list of integers. If the column means something else, set data.columns."
        )
    return array.astype(np.int64)


def _label(record: Record, value: Any) -> str:
    name = unicodedata.normalize("NFKC", as_text(record, "label", value)).strip()
    # A spreadsheet or a data frame may have made 1 into 1.0, 1,0 or 1e+00.
    number = float(name.replace(",", ".")) if _DECIMAL.fullmatch(name) else 0.5
    return str(int(number)) if number.is_integer() else name
