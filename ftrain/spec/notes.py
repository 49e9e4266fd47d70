"""What a run says of its data before it starts: what was left out, cut or packed."""

from collections.abc import Iterator

from ftrain.data.examples import Examples
from ftrain.data.rows import ExampleRows
from ftrain.spec.datasets import Datasets
from ftrain.spec.labels import Labels


def notes_on(data: Datasets) -> Iterator[str]:
    """Yields the notes on the starting weights and the data that the user should see before training."""
    seq_len = data.origin.spec.data.seq_len
    yield from data.origin.pretrained.notes if data.origin.pretrained else ()
    for key, mixture in (("train", data.train), ("valid", data.valid)):
        for source, content in data.opened(key):
            yield from (f"data.{key}: {note}" for note in source.found.notes)
            yield from (f"data.{key}: {note}" for note in (content.notes if content else ()))
            if content and isinstance(content, Examples):
                yield from (f"data.{key}: {note}" for note in Labels(content, data.classes).notes)
        parts = [part for part in (mixture.parts if mixture else ()) if isinstance(part, ExampleRows)]
        if not parts:
            continue
        count, rows, tokens = (
            sum(each)
            for each in zip(*((len(p.examples) - p.unanswered, p.count, p.tokens) for p in parts), strict=True)
        )
        yield f"data.{key}: {count:,} examples in {rows:,} rows, which are {tokens / (rows * seq_len):.0%} full."
        if overlong := sum(part.overlong for part in parts):
            longest = max(part.examples.longest for part in parts)
            yield (
                f"data.{key}: {overlong:,} overlong examples are cut to {seq_len:,} tokens. "
                f"data.seq_len = {longest} would hold all."
            )
        if unanswered := sum(part.unanswered for part in parts):
            more = ", or what fits of the two replies is equal" * data.has_pairs
            yield f"data.{key}: {unanswered:,} of those are left out, since their prompt alone fills a row{more}."
        if skipped := sum(part.examples.skipped for part in parts):
            yield f"data.{key}: {skipped:,} records have no target, and are left out."
    if data.classes:
        yield f"{len(data.classes):,} classes: {', '.join(data.classes[:20])}{', ...' * (len(data.classes) > 20)}."
