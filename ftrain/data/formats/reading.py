"""Detects a file's format from its content, and reads its records. A file of no other format is plain text."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from ftrain.core.errors import UserError
from ftrain.data.cache import cached
from ftrain.data.columns import Columns
from ftrain.data.file import DataFile
from ftrain.data.formats import arrow_files, json_files, tables, token_files
from ftrain.data.formats.record import Record

_HEAD = 1 << 16
_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")


@dataclass(frozen=True)
class Reader:
    """A data file with its detected format, from which records can be read."""

    file: DataFile
    format: Literal["text", "json", "table", "arrow", "tokens"]
    columns: Columns
    table: tables.Table | None = None

    @property
    def has_records(self) -> bool:
        return self.format not in ("text", "tokens")

    def open(self) -> IO[bytes]:
        return (self.file.plain() if self.format == "arrow" else self.file.path).open("rb")

    def records(self, raw: IO[bytes]) -> Generator[Record, None, None]:
        """Yields the file's records from `raw`, the stream that `open` returned."""
        if self.format == "arrow":
            yield from arrow_files.read_arrow_records(self.file, raw, self.columns)
            return
        with self.file.text(raw) as text:
            if self.table:
                yield from tables.read_table(self.file, text, self.table, self._is_quoted(self.table))
            else:
                yield from json_files.read_json_records(self.file, text)

    def _is_quoted(self, table: tables.Table) -> bool:
        if table.separator != "\t":
            return True
        with self.open() as raw, self.file.text(raw) as text:
            return tables.uses_quotes(text, table)


def readers_for(files: Sequence[DataFile], columns: Columns) -> list[Reader]:
    """Returns a reader for each file. The detected formats are cached, since there may be thousands of files."""

    def write(folder: Path) -> None:
        found = [_reader_for(file, columns) for file in files]
        (folder / "formats").write_text(json.dumps([(each.format, each.table and vars(each.table)) for each in found]))

    noted = cached(("formats", columns, [(file.suffix, file.version) for file in files]), write) / "formats"
    return [
        Reader(file, format, columns, table and tables.Table(**table))
        for file, (format, table) in zip(files, json.loads(noted.read_text()), strict=True)
    ]


def _reader_for(file: DataFile, columns: Columns) -> Reader:
    try:
        head = file.head(_HEAD)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if token_files.holds_tokens(file, head):
        return Reader(file, "tokens", columns)
    if head.startswith((arrow_files.PARQUET, arrow_files.ARROW_FILE, arrow_files.ARROW_STREAM)) and b"\0" in head:
        return Reader(file, "arrow", columns)
    if head.startswith(b"PK\3\4"):
        raise UserError(f"{file} is a zip archive or a spreadsheet. Unpack it, or save it as CSV in UTF-8.")
    if b"\0" in head:
        raise not_text(file)
    start = head.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    as_json = Reader(file, "json", columns)
    if file.suffix in _JSON or not start.strip():
        return as_json if start.strip() else Reader(file, "text", columns)
    if json_files.OPENING.match(start) and _starts_with_known_record(as_json):
        return as_json
    table, expected = tables.find_table(start, columns), file.suffix in _TABLES or columns.classify or columns.chosen
    if table and (expected or _is_plainly(table, start)):
        return Reader(file, "table", columns, table)
    if expected:
        raise UserError(f"{file}: {unknown_columns(tables.first_row(start), columns)}")
    return Reader(file, "text", columns)


def _is_plainly(table: tables.Table, start: str) -> bool:
    """Returns whether a file is clearly a table, and not prose whose commas happen to set off a column's name."""
    has_rows = len(start.rstrip().splitlines()) > table.header
    return has_rows and len(table.names) > 1 and table.regular > 0.9 and all(len(n.split()) < 4 for n in table.names)


def not_text(file: DataFile) -> UserError:
    """Returns the error for a file that was taken for text but holds NUL bytes."""
    return UserError(
        f"{file} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8; if it is a file of tokens, name it *.bin."
    )


def unknown_columns(names: list[str], columns: Columns) -> str:
    """Returns the message for columns that match no kind of record, which lists the names that would."""
    wanted = "; ".join(" and ".join(columns.chosen.get(role, role) for role in kind.needs) for kind in columns.kinds)
    return (
        f"its columns are {', '.join(repr(name[:40]) for name in names[:12])}, and ftrain looks for: {wanted}. "
        'Rename them, or name yours in data.columns, as in {text = "body"}.'
    )


def _starts_with_known_record(reader: Reader) -> bool:
    with reader.open() as raw:
        try:
            return reader.columns.match(next(reader.records(raw)).fields) is not None
        except UserError:
            return False
