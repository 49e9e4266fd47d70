"""Reads Parquet files, Arrow files and Arrow streams, a batch at a time and only the columns in use."""

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import IO, Any

from ftrain.core.errors import UserError
from ftrain.data.columns import Columns
from ftrain.data.formats.record import Record

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"

_ROWS = 1024


def read_arrow_records(file: object, raw: IO[bytes], columns: Columns) -> Iterator[Record]:
    import pyarrow as pa

    try:
        schema, batches = _open(raw, columns)
        used, classes, number = _used(schema, columns), _class_names(schema), 0
        unread = tuple(name for name in schema.names if name not in used)
        for batch in batches:
            if len(used) == 1 and pa.types.is_integer(schema.field(used[0]).type):
                # foundation-model-stack's form: each batch is one document.
                values = {used[0]: [batch[used[0]].to_numpy(zero_copy_only=False)]}
            else:
                values = {name: _values(batch[name], classes.get(name)) for name in used}
            for row in zip(*values.values(), strict=True):
                number += 1
                yield Record(file, "row", number, dict(zip(used, row, strict=True)), unread)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {file}: {error}. Copy it again.") from error


def _open(raw: IO[bytes], columns: Columns) -> tuple[Any, Iterable[Any]]:
    import pyarrow as pa
    import pyarrow.parquet

    opening = raw.read(6)
    raw.seek(0)
    if opening.startswith(PARQUET):
        parquet = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        used = _used(parquet.schema_arrow, columns)
        return parquet.schema_arrow, parquet.iter_batches(_ROWS, columns=used, use_threads=False)
    if opening == ARROW_FILE:
        reader = pa.ipc.open_file(raw)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(raw)
    return stream.schema, stream


def _used(schema: Any, columns: Columns) -> list[str]:
    import pyarrow as pa

    # Beside a text column, an integer column named "tokens" holds a count, not token ids.
    others = [each.name for each in schema if each.name.lower() != "tokens" or not pa.types.is_integer(each.type)]
    match = columns.match(others) or columns.match(schema.names)
    return list(match[1].values()) if match else schema.names


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the class names of each label column. Hugging Face's `datasets` stores them in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}


def _values(column: Any, classes: list[str] | None) -> list[Any]:
    import pyarrow as pa

    if classes:
        return [classes[n] if n is not None and 0 <= n < len(classes) else None for n in column.to_pylist()]
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if is_list and pa.types.is_integer(column.type.value_type) and not column.null_count + column.values.null_count:
        flat = column.values.to_numpy()
        return [flat[start:stop] for start, stop in pairwise(column.offsets.to_numpy())]
    return _without_nulls(column.to_pylist()) if pa.types.is_nested(column.type) else column.to_pylist()


def _without_nulls(value: Any) -> Any:
    """Removes null keys at every depth, since Arrow gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
