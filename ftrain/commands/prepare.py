"""`ftrain prepare`: tokenizes a spec's data, and shows what the model will learn from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ftrain.core.model import IGNORED
from ftrain.data.rows import PADDING
from ftrain.objectives.preferences import CHOSEN, REJECTED
from ftrain.spec.datasets import Datasets
from ftrain.spec.notes import notes_on


@dataclass(frozen=True)
class Shown:
    """A decoded training example, with its class if the model is a classifier."""

    parts: list[tuple[str, bool]]
    """The example's text in pieces, each with whether its tokens count towards the loss."""
    label: str | None = None


def summary(data: Datasets) -> Iterator[str]:
    """Tokenizes and checks the data, and yields lines on the size of each split and on what was left out."""
    data.check()
    for key, mixture in (("train", data.train), ("valid", data.valid)):
        if mixture and not data.is_endless:
            rows, tokens = sum(part.count for part in mixture.parts), sum(part.tokens for part in mixture.parts)
            yield f"data.{key}: {tokens:,} tokens, for {rows:,} rows of {mixture.seq_len:,}."
    yield from notes_on(data)


def examples(data: Datasets) -> Iterator[Shown]:
    """Yields the examples of the first epoch, in the order of training. A row of a text stream counts as one."""
    spec, decode = data.origin.spec, data.origin.tokenizer.decode
    for position in range(data.train.count):
        batch = data.train.batch(range(position, position + 1), spec.seed, spec.data.shuffle)
        row = {name: x[0].numpy() for name, x in batch.items()}
        documents = row.get("documents", np.zeros_like(row["tokens"]))
        for document in np.unique(documents[documents != PADDING]):
            tokens, targets = (row[name][documents == document].tolist() for name in ("tokens", "targets"))
            if data.classes:
                yield Shown([(decode(tokens), False)], data.classes[max(targets)])
                continue
            if "branches" not in row:
                yield Shown(list(_parts(decode, tokens, targets)))
                continue
            branches = row["branches"][documents == document]
            sides: list[tuple[str, bool]] = []
            for name, other in (("chosen", REJECTED), ("rejected", CHOSEN)):
                own = (np.compress(branches != other, each).tolist() for each in (tokens, targets))
                sides += [("\n" * bool(sides) + f"({name}) ", False), *_parts(decode, *own)]
            yield Shown(sides)


def _parts(decode: Callable[[list[int]], str], tokens: list[int], targets: list[int]) -> Iterator[tuple[str, bool]]:
    ids, done = [*tokens, *targets[-1:] * (targets[-1] != IGNORED)], 0
    for learned, run in groupby([False, *(target != IGNORED for target in targets)]):
        before, done = decode(ids[:done]), done + len(list(run))
        yield decode(ids[:done])[len(before) :], learned
