"""Examples, tokenized once into a cache: each has inputs and targets of its own, and sees no other."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from ftrain.core.model import IGNORED
from ftrain.data.batching import in_groups
from ftrain.data.cache import cached, mapped, version
from ftrain.data.chat import TemplateRefusal, draft, encode_chats
from ftrain.data.columns import Form
from ftrain.data.fields import Item, items_of_form
from ftrain.data.formats.reading import Reader
from ftrain.data.order import scattered
from ftrain.data.progress import Reading
from ftrain.data.tokenizers import Tokenizer

MAX_CLASSES = 10_000

Pair = tuple[np.ndarray, np.ndarray]
"""Inputs, and the target of each."""


@dataclass(frozen=True)
class Examples:
    tokens: np.ndarray
    targets: np.ndarray
    spans: np.ndarray
    """[example, 3]: its start and stop in the two arrays, and how many targets it has."""
    classes: dict[str, str] | None
    """Each class's name, in the order of the numbers that `targets` has; and where it was first seen."""
    fingerprint: str
    largest: int
    skipped: int
    """Records whose labels are all -100."""
    conversational: bool

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def longest(self) -> int:
        return int((self.spans[:, 1] - self.spans[:, 0]).max(initial=0))

    def split(self, share: float) -> tuple["Examples", "Examples"]:
        """The rest, and `share` of them from all over, since a file may be sorted."""
        held = np.zeros(len(self), bool)
        held[np.argsort(scattered(len(self)))[: max(round(len(self) * share), len(self) > 1)]] = True
        return replace(self, spans=self.spans[~held]), replace(self, spans=self.spans[held], skipped=0)


def tokenize_examples(readers: Sequence[Reader], form: Form, tokenizer: Tokenizer, class_at: int) -> Examples:
    """`class_at` is the token whose target is the class: 0 or -1."""
    chat = tokenizer.template, tokenizer.bos, dict(tokenizer.named_tokens)
    key = (
        form,
        dict(readers[0].columns.chosen),
        [version(r.file.path) for r in readers],
        tokenizer.fingerprint,
        chat,
        class_at,
    )
    folder = cached(key, lambda folder: _write(folder, Reading(readers), form, tokenizer, class_at))
    tokens, targets = (mapped(folder / name, "<i4") for name in ("tokens", "targets"))
    spans = mapped(folder / "spans", "<i8").reshape(-1, 3)
    return Examples(tokens, targets, spans, **json.loads((folder / "about.json").read_text()))


def _write(folder: Path, reading: Reading, form: Form, tokenizer: Tokenizer, class_at: int) -> None:
    classes, digests = _Classes(), [xxhash.xxh3_64() for _ in range(3)]
    about = {"largest": 0, "skipped": 0, "conversational": False}

    def numbered() -> Iterator[tuple[Item, int]]:
        for reader, raw in reading:
            for item in items_of_form(form, reader, raw):
                about["conversational"] |= item.messages is not None
                yield item, classes.number(item)

    written = 0
    with reading.shown():
        for pairs in in_groups(lambda group: _encode(group, tokenizer, class_at), numbered(), _size):
            kept = [pair for pair in pairs if len(pair[0])]
            about["skipped"] += len(pairs) - len(kept)
            tokens, targets = (np.concatenate([[], *(pair[i] for pair in kept)]).astype("<i4") for i in (0, 1))
            stops = np.cumsum([len(inputs) for inputs, _ in kept], dtype="<i8")
            counts = np.array([np.count_nonzero(wanted != IGNORED) for _, wanted in kept], "<i8")
            spans = np.stack([written + stops - np.diff(stops, prepend=0), written + stops, counts], 1)
            for name, array, digest in zip(
                ("tokens", "targets", "spans"), (tokens, targets, spans), digests, strict=True
            ):
                with (folder / name).open("ab") as out:
                    out.write(content := array.tobytes())
                digest.update(content)
            ids = tokens if form == "classes" else np.maximum(tokens, targets)
            written, about["largest"] = written + len(tokens), int(ids.max(initial=about["largest"]))
            reading.show()
    fingerprint = xxhash.xxh3_64_hexdigest(repr([*(d.digest() for d in digests), *classes.numbers]).encode())
    found = {"classes": classes.places if form == "classes" else None, "fingerprint": fingerprint}
    (folder / "about.json").write_text(json.dumps(about | found))


class _Classes:
    """Numbered as they are met. Spellings that differ only in letter case are one class."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.places: dict[str, str] = {}

    def number(self, item: Item) -> int:
        if item.label is None:
            return IGNORED
        if (name := item.label.casefold()) not in self.numbers:
            if len(self.numbers) == MAX_CLASSES:
                raise item.record.fault(f"its label is past the limit of {MAX_CLASSES:,} classes. Check data.columns.")
            self.numbers[name], self.places[item.label] = len(self.numbers), item.record.place
        return self.numbers[name]


def _size(numbered: tuple[Item, int]) -> int:
    item = numbered[0]
    if item.messages:
        # Offsets take several times the memory of ids.
        return 4 * sum(len(message.content) + len(message.input or "") + 64 for message in item.messages)
    return len(item.text or "") if item.tokens is None else len(item.tokens)


def _encode(group: list[tuple[Item, int]], tokenizer: Tokenizer, class_at: int) -> list[Pair]:
    chats, drafts = [item.messages for item, _ in group if item.messages], []
    for item, _ in group:
        try:
            drafts += [draft(item.messages, tokenizer)] if item.messages else []
        except TemplateRefusal as refusal:
            raise item.record.fault(f"{refusal}. Mend the chat, or use another tokenizer.") from None
    encoded = iter(encode_chats(chats, drafts, tokenizer) if chats else ())
    texts = iter(tokenizer.encode_whole([item.text for item, _ in group if item.text is not None]))
    pairs = []
    for item, number in group:
        if item.messages:
            ids, learned = next(encoded)
            pairs.append(_shifted(ids, np.where(learned, ids, IGNORED)))
        elif item.tokens is not None and item.labels is not None:
            pairs.append(_shifted(item.tokens, item.labels))
        else:
            targets = np.full(len(ids := next(texts)), IGNORED)
            if not len(ids):
                raise item.record.fault("its text has no tokens. Remove the record.")
            targets[class_at] = number
            pairs.append((ids, targets))
    return pairs


def _shifted(ids: np.ndarray, labels: np.ndarray) -> Pair:
    """What follows the last target teaches nothing, and is left out."""
    last = np.flatnonzero(labels != IGNORED).max(initial=0)
    return ids[:last], labels[1 : last + 1]
