"""A record as its file has it, and how to say what is wrong with one."""

from typing import Any, NamedTuple

from ftrain.core.errors import UserError

MAX_RECORD = 64 << 20
"""Characters."""


class Record(NamedTuple):
    file: object
    unit: str
    number: int
    fields: dict[str, Any]
    unread: tuple[str, ...] = ()
    """The columns that the file has besides."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    def fault(self, cause: str) -> UserError:
        return UserError(f"{self.place}: {cause}")


def line_fault(file: object, line: int, cause: str) -> UserError:
    return Record(file, "line", line, {}).fault(cause)
