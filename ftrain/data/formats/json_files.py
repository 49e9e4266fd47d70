"""Reads JSON Lines and JSON arrays one object at a time, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator
from typing import IO

from ftrain.data.formats.record import MAX_RECORD, Record, line_fault

OPENING = re.compile(r'\s*\[?\s*\{\s*"')

_BLOCK = 1 << 20
# Files that were joined keep their byte-order marks.
_GAP = re.compile(r"[\s,\ufeff]*")
_decode = json.JSONDecoder().raw_decode


def read_json_records(file: object, text: IO[str]) -> Iterator[Record]:
    buffer, at, line, started, in_array, closed = "", 0, 1, False, False, False

    def read_more() -> bool:
        nonlocal buffer, at
        more = text.read(max(_BLOCK, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    def require_within_limit(end: int) -> None:
        if end - at > MAX_RECORD:
            raise line_fault(file, line, f"the record is past the limit of {MAX_RECORD:,} characters.") from None

    while True:
        start = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if at == len(buffer):
            if read_more():
                continue
            if in_array:
                raise line_fault(file, line, "the array is never closed, so the file is cut short. Copy it again.")
            return
        if buffer[at] == ("]" if in_array else "" if started else "["):
            at, started, in_array, closed = at + 1, True, not in_array, in_array
            continue
        if buffer[at] != "{" or closed:
            found = buffer[at : at + 30].partition("\n")[0]
            raise line_fault(file, line, f"found {found!r}. Give one JSON object a line, or one array of objects.")
        try:
            fields, end = _decode(buffer, at)
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            require_within_limit(len(buffer) if ran_out else error.pos)
            if ran_out and read_more():
                continue
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise line_fault(file, line, f"the record that starts here is not valid JSON ({cause}). Mend it.") from None
        except (RecursionError, ValueError):
            raise line_fault(file, line, "the record nests too deeply, or has too long a number. Mend it.") from None
        require_within_limit(end)
        yield Record(file, "line", line, fields)
        line, at, started = line + buffer.count("\n", at, end), end, True
