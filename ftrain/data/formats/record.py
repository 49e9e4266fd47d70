"""A record as read from its file, and errors that point to it."""

from typing import Any, NamedTuple

from ftrain.core.errors import UserError

MAX_RECORD = 64 << 20
"""The largest size of a record, in characters."""


class Record(NamedTuple):
    """One JSON object or table row, with the file and the line or row that it came from."""

    file: object
    unit: str
    number: int
    fields: dict[str, Any]
    unread: tuple[str, ...] = ()
    """The names of the file's other columns, which were not loaded."""
    after_empty: bool = False
    """Whether a table has empty rows just before it."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    def fault(self, cause: str) -> UserError:
        """Returns an error that gives the record's place in its file, followed by `cause`."""
        return UserError(f"{self.place}: {cause}")


def line_fault(file: object, line: int, cause: str) -> UserError:
    """Returns an error that gives a file and a line, followed by `cause`."""
    return Record(file, "line", line, {}).fault(cause)
