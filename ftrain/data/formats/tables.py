"""Reads CSV and TSV as spreadsheets save them: with any usual separator, empty rows, and a title above the header."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from ftrain.data.columns import ROLES, Columns, plain
from ftrain.data.formats.record import MAX_RECORD, Record, line_fault

_SEPARATORS, _SAMPLE, _TITLES = "\t,;|", 200, 10
_NO_LABELS, _FEW_ROWS = ("id", "idx", "index", "key", "url", "date"), 20
_READINGS: list[tuple[str, Any]] = [("\t", csv.QUOTE_NONE), *((each, csv.QUOTE_MINIMAL) for each in _SEPARATORS)]

Row = tuple[int, list[str]]
"""The line on which a row starts, and the row's cells."""


@dataclass(frozen=True)
class Table:
    """The detected layout of a CSV or TSV file."""

    separator: str
    names: list[str]
    header: int
    """The line number of the header, or 0 if there is none."""
    regular: float
    """The share of the sampled rows that have as many cells as there are names."""


def find_table(head: str, columns: Columns) -> Table | None:
    """Detects a table's layout from `head`, the start of its file. Returns None if no layout has usable columns.

    The layout with the most known columns wins, and among those, the one whose rows are most regular.
    """
    found: list[tuple[int, Table]] = []
    for separator, quoting in _READINGS:
        rows = list(islice(_rows(csv.reader(io.StringIO(head), delimiter=separator, quoting=quoting)), _SAMPLE))
        for index, (line, names) in enumerate(rows[:_TITLES]):
            # A row with one known name may be data and not the header, if rows as wide come before it.
            is_widest = all(sum(map(bool, cells)) < max(2, len(names)) for _, cells in rows[:index])
            if (match := columns.match(names)) and (is_widest or len(match[1]) > 1):
                found.append((len(match[1]), Table(separator, names, line, _regular(rows[index + 1 :], len(names)))))
        if columns.classify and not columns.chosen and (table := _text_and_label(rows, separator)):
            found.append((0, table))
    return max(found, key=lambda each: (each[0], each[1].regular, len(each[1].names)), default=(0, None))[1]


def first_row(head: str) -> list[str]:
    """Returns the cells of the first non-empty row, split by whichever separator gives the most."""
    readings = (next(_rows(csv.reader(io.StringIO(head), delimiter=each)), (0, []))[1] for each in _SEPARATORS)
    return max(readings, key=len)


def _text_and_label(rows: list[Row], separator: str) -> Table | None:
    """Detects a table of a text and a label that has no header, or one with unknown names.

    Unless the header names the text, the label is the column with fewer distinct values.
    """
    pairs = [(line, cells) for line, cells in rows if len(cells) > 1 and all(cells[:2]) and not any(cells[2:])]
    if len(pairs) < len(rows) / 2 or not pairs:
        return None
    counts = [Counter(cells[column].strip().casefold() for _, cells in pairs) for column in (0, 1)]
    label = int(len(counts[1]) <= len(counts[0]))
    heading = [plain(cell) for cell in pairs[0][1][:2]]
    label = next((1 - column for column in (0, 1) if heading[column] in ROLES["text"]), label)
    if heading[label] in _NO_LABELS or len(counts[label]) == len(pairs) > _FEW_ROWS:
        return None
    line, first = pairs[0][0], pairs[0][1][label].strip().casefold()
    lone = [name for name, count in counts[label].items() if count == 1]
    words = [name for name in counts[label] if not name.lstrip("-").isdigit()]
    is_header = first in lone and first in words and [first] in (lone, words) and len(pairs) > 4
    is_header &= all(len(cell.split()) < 4 for cell in pairs[0][1])
    is_header |= any(cell.strip().lower() in (*ROLES["text"], *ROLES["label"]) for cell in pairs[0][1])
    names = ["text", "label"] if label else ["label", "text"]
    return Table(separator, names, line if is_header else 0, len(pairs) / len(rows))


def read_table(file: object, text: IO[str], table: Table, quoted: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    spaced = len(table.names) > 1 and all(name.startswith(" ") for name in table.names[1:])
    reader = csv.reader(text, delimiter=table.separator, strict=True, quoting=quoting, skipinitialspace=spaced)
    width, last = len(table.names), 0
    try:
        for line, cells in _rows(reader):
            after_empty, last = line > last + 1, reader.line_num
            if line <= table.header or cells == table.names:
                continue
            if any(cell.strip() for cell in cells[width:]):
                cause = (
                    f"the row has {len(cells)} cells, not {width}. Put a cell that holds {table.separator!r} in quotes."
                )
                raise line_fault(file, line, cause)
            fields = dict(zip(table.names, [*cells, *[""] * width], strict=False))
            yield Record(file, "line", line, fields, after_empty=after_empty)
    except csv.Error as error:
        cause = f'the row cannot be read ({error}). Close each quoted cell, and write a quote inside one as "".'
        raise line_fault(file, last + 1, cause) from None


def uses_quotes(text: IO[str], table: Table) -> bool:
    """Returns whether a TSV file quotes its cells as CSV does. Spreadsheets do; elsewhere a quote is ordinary text."""
    csv.field_size_limit(MAX_RECORD)
    reader, width = csv.reader(text, delimiter=table.separator, strict=True), len(table.names)
    try:
        # A stray quote would swallow whole rows, and with them their separators.
        return not any("\n" in cell and cell.count("\t") >= width - 1 > 0 for row in reader for cell in row)
    except csv.Error:
        return False


def _rows(reader: Iterable[list[str]]) -> Iterator[Row]:
    line = 1
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield line, cells
        line = reader.line_num + 1  # type: ignore[attr-defined]


def _regular(rows: list[Row], width: int) -> float:
    return sum(len(cells) == width for _, cells in rows) / len(rows) if rows else 1.0
