"""Reads the records that `ftrain predict` answers, which need no label and no reply."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import IO

from ftrain.core.errors import UserError
from ftrain.data.classes import class_number
from ftrain.data.columns import Columns, Kind
from ftrain.data.fields import Item
from ftrain.data.file import DataFile
from ftrain.data.formats.reading import Reader, readers_for, unknown_columns
from ftrain.data.formats.record import MAX_RECORD, Record, line_fault
from ftrain.data.locating import find_files
from ftrain.data.messages import arguments_of, prompt_of
from ftrain.data.template import REPLY, Chat
from ftrain.data.values import Unusable, as_text, is_empty

_CONTEXT = ("system", "history", "tools", "template_arguments")
_TO_CLASSIFY = Kind("classes", ("text_a", "text_b")), Kind("classes", ("text",))
_TO_CONTINUE = (
    Kind("examples", ("messages",), _CONTEXT),
    Kind("examples", ("instruction",), ("input", *_CONTEXT)),
    Kind("examples", ("prompt",), ("input", *_CONTEXT)),
    Kind("examples", ("text",)),
)
_SAMPLE = 50


@dataclass(frozen=True)
class _Asking(Columns):
    """Columns of which only the inputs are needed."""

    is_classifier: bool = False

    @property
    def kinds(self) -> list[Kind]:
        kinds = _TO_CLASSIFY if self.is_classifier else _TO_CONTINUE
        named = self.chosen.keys() & {role for kind in kinds for role in (*kind.needs, *kind.takes)}
        return [kind for kind in kinds if named <= {*kind.needs, *kind.takes}]


class Questions:
    """A source's records in order. In a plain text file, each line that is not blank is one."""

    def __init__(self, source: str, columns: Columns, known: Mapping[str, str], classes: Sequence[str] | None) -> None:
        """`known` has the names of the run's own columns, which the source may use or not."""
        names = [columns.chosen] if columns.chosen else [known, {}] if known else [{}]
        self._columns = [_Asking(each, None, columns.ignored, classes is not None) for each in names]
        self._classes = classes
        self.found = find_files(source, "test")
        self.readers = [self._reader(file) for file in self.found.files]

    def read(self, reader: Reader, raw: IO[bytes]) -> Iterator[Item]:
        """Yields an item for each record. One with nothing to answer has its `lack`."""
        for record in reader.records(raw) if reader.has_records else _lines(reader, raw):
            try:
                yield self._item(
                    record, self._columns if reader.has_records else [replace(self._columns[0], chosen={})]
                )
            except Unusable as lack:
                yield Item(record, "examples", lack=str(lack))

    def _reader(self, file: DataFile) -> Reader:
        found: list[Reader] = []
        errors: list[UserError] = []
        for columns in [*self._columns, *([Columns(classify=True)] if self._classes else [])]:
            try:
                (reader,) = readers_for([file], columns)
            except UserError as error:
                errors.append(error)
                continue
            if reader.format == "tokens":
                raise UserError(
                    f"{file} holds token ids, and predict reads text. Give the records that they were made of."
                )
            if reader.has_records and (isinstance(columns, _Asking) or self._has_labels(reader)):
                return reader
            found += [reader] if reader.format == "text" else []
        if not found:
            raise errors[0]
        return found[0]

    def _has_labels(self, reader: Reader) -> bool:
        """Whether a table with no header really has the model's classes in a column, and is no text with commas."""
        with suppress(UserError), reader.open() as raw, closing(reader.records(raw)) as records:
            labels = [str(each.fields.get("label")).strip() for each in islice(records, _SAMPLE)]
            return all(class_number(each, tuple(self._classes or ())) is not None for each in labels if each)
        return False

    def _item(self, record: Record, readings: Sequence[Columns]) -> Item:
        filled = [name for name, value in record.fields.items() if not is_empty(value)]
        if not (match := next(filter(None, (each.match(filled) for each in readings)), None)):
            if filled and not any(each.match(record.fields) for each in readings):
                raise record.fault(unknown_columns(list(record.fields), readings[0]))
            raise Unusable("no text")
        values = {role: record.fields[name] for role, name in match[1].items()}
        if texts := [as_text(record, role, values[role]) for role in ("text", "text_a", "text_b") if role in values]:
            return Item(record, match[0].form, texts[0], second_text=texts[1] if texts[1:] else None)
        messages, _ = prompt_of(record, values)
        while messages and messages[-1].role == REPLY:
            messages.pop()
        if not messages:
            raise Unusable("no prompt")
        return Item(record, "examples", chat=Chat(messages, arguments_of(record, values)))


def _lines(reader: Reader, raw: IO[bytes]) -> Iterator[Record]:
    with reader.file.text(raw) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise line_fault(reader.file, number, f"it is past the limit of {MAX_RECORD:,} characters. Split it.")
            if line.strip():
                yield Record(reader.file, "line", number, {"text": line.rstrip("\n")})
