"""Examples, tokenized once into a cache. Each has its own inputs and targets, and attends to no other example."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ftrain.core.model import IGNORED
from ftrain.data.batching import in_groups
from ftrain.data.cache import cached, mapped
from ftrain.data.chat import draft, encode_chats
from ftrain.data.columns import Form
from ftrain.data.fields import Item, items_of_form
from ftrain.data.findings import Findings
from ftrain.data.formats.reading import Reader
from ftrain.data.order import scattered
from ftrain.data.pairs import joined
from ftrain.data.progress import Reading
from ftrain.data.template import Chat, TemplateRefusal
from ftrain.data.tokenizers import Tokenizer

MAX_CLASSES = 10_000


class Example(NamedTuple):
    """One tokenized example: its input ids, and the target at each position."""

    inputs: np.ndarray
    targets: np.ndarray
    types: np.ndarray | None = None
    """For two texts or two replies, the part to which each input belongs."""
    is_more: bool = False
    """Whether this example comes from the same record as the one before it."""


@dataclass(frozen=True)
class Examples:
    """A source's tokenized examples, stored end to end in memory-mapped arrays."""

    tokens: np.ndarray
    targets: np.ndarray
    types: np.ndarray
    """Each token's part: 1 in a second text, or its branch in a preference pair. It is empty if there are none."""
    spans: np.ndarray
    """Each example's start and stop in `tokens` and `targets`, and its number of targets, as [example, 3]."""
    more: np.ndarray
    """A flag for each example of the unsplit source: whether it comes from the same record as the one before it."""
    classes: dict[str, str] | None
    """Each class's name and the place where it was first seen, in the order of the class numbers in `targets`."""
    fingerprint: str
    largest: int
    """The largest token id."""
    skipped: int
    """The number of records left out because all their labels are -100, or no reply is marked to be learned."""
    conversational: bool
    notes: list[str]

    @staticmethod
    def of(examples: Sequence[Example]) -> "Examples":
        """Holds a few examples in memory."""
        lengths = np.array([len(example.inputs) for example in examples])
        stops = lengths.cumsum()
        ones = np.ones_like(stops)
        spans = np.stack([stops - lengths, stops, ones], 1)
        tokens = np.concatenate([example.inputs for example in examples])
        targets = np.concatenate([example.targets for example in examples])
        types = [np.zeros(len(each.inputs), bool) if each.types is None else each.types for each in examples]
        parts = np.concatenate(types)
        more = np.zeros(len(examples), bool)
        return Examples(tokens, targets, parts if parts.any() else parts[:0], spans, more, None, "", 0, 0, False, [])

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def longest(self) -> int:
        return int((self.spans[:, 1] - self.spans[:, 0]).max(initial=0))

    def without_classes(self, numbers: Sequence[int]) -> "Examples":
        """Returns the examples whose class is not one of `numbers`."""
        first_targets = self.targets[self.spans[:, 0]]
        last_targets = self.targets[self.spans[:, 1] - 1]
        labels = np.maximum(first_targets, last_targets)
        return replace(self, spans=self.spans[~np.isin(labels, numbers)])

    def split(self, share: float) -> tuple["Examples", "Examples"]:
        """Returns the training examples, and those of a held-out `share` of the records.

        The held-out records are drawn from all over the source, since a file may be sorted.
        """
        held = np.zeros(count := int(np.count_nonzero(~self.more)), bool)
        held[np.argsort(scattered(count))[: max(round(count * share), count > 1)]] = True
        held = held[np.cumsum(~self.more) - 1]
        return replace(self, spans=self.spans[~held]), replace(self, spans=self.spans[held], skipped=0)


def tokenize_examples(readers: Sequence[Reader], form: Form, tokenizer: Tokenizer, class_at: int) -> Examples:
    """Tokenizes the readers' records as examples, or loads them from the cache.

    `class_at` is the position of the token whose target is the class: 0 or -1.
    """
    chat = tokenizer.template, tokenizer.bos, dict(tokenizer.named_tokens)
    key = (
        form,
        readers[0].columns,
        [each.file.version for each in readers],
        tokenizer.fingerprint,
        chat,
        class_at,
    )
    folder = cached(key, lambda folder: _write(folder, Reading(readers), form, tokenizer, class_at))
    tokens, targets = (mapped(folder / name, "<i4") for name in ("tokens", "targets"))
    spans = mapped(folder / "spans", "<i8").reshape(-1, 3)
    return Examples(
        tokens,
        targets,
        mapped(folder / "types", "i1"),
        spans,
        mapped(folder / "more", "?"),
        **json.loads((folder / "about.json").read_text()),
    )


def _write(folder: Path, reading: Reading, form: Form, tokenizer: Tokenizer, class_at: int) -> None:
    classes, digests = _Classes(), [xxhash.xxh3_64() for _ in range(3)]
    about = {"largest": 0, "skipped": 0, "conversational": False}
    findings = Findings(reading.readers[0].columns, tokenizer, are_examples=True)
    (folder / "types").touch()
    (folder / "more").touch()

    def numbered() -> Iterator[tuple[Item, int]]:
        for reader, raw in reading:
            for item in items_of_form(form, reader, raw, findings):
                about["conversational"] |= item.chat is not None
                yield item, classes.number(item)

    written = 0
    with reading.shown():
        for group in in_groups(lambda some: encode_items(some, tokenizer, class_at), numbered(), _size):
            kept = [each for each in group if len(each.inputs)]
            about["skipped"] += len(group) - len(kept)
            columns = [each.inputs for each in kept], [each.targets for each in kept]
            tokens, targets = (
                np.concatenate([np.empty(0, "<i4"), *each], dtype="<i4", casting="unsafe") for each in columns
            )
            lengths = np.array([len(example.inputs) for example in kept], dtype="<i8")
            stops = lengths.cumsum()
            targets_so_far = np.cumsum(targets != IGNORED, dtype="<i8")
            counts = np.diff(targets_so_far[stops - 1], prepend=0)
            starts = written + stops - lengths
            spans = np.stack([starts, starts + lengths, counts], 1)
            for name, array, digest in zip(
                ("tokens", "targets", "spans"), (tokens, targets, spans), digests, strict=True
            ):
                with (folder / name).open("ab") as out:
                    out.write(content := array.tobytes())
                digest.update(content)
            with (folder / "more").open("ab") as out:
                out.write(bytes(each.is_more for each in kept))
            if any(each.types is not None for each in kept):
                parts = [np.zeros(len(each.inputs)) if each.types is None else each.types for each in kept]
                types = np.concatenate(parts, dtype="i1", casting="unsafe")
                with (folder / "types").open("r+b") as sparse:
                    sparse.seek(written)
                    sparse.write(types.tobytes())
            ids = tokens if form == "classes" else np.maximum(tokens, targets)
            written, about["largest"] = written + len(tokens), int(ids.max(initial=about["largest"]))
            reading.show()
    if (folder / "types").stat().st_size:
        os.truncate(folder / "types", written)
    fingerprint = xxhash.xxh3_64_hexdigest(repr([*(d.digest() for d in digests), *classes.numbers]).encode())
    found = {
        "classes": classes.places if form == "classes" else None,
        "fingerprint": fingerprint,
        "notes": findings.notes(),
    }
    (folder / "about.json").write_text(json.dumps(about | found))


class _Classes:
    """The classes seen so far, numbered in order of appearance. Names that differ only in letter case are one class."""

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
    if item.chat:
        # Offsets take several times the memory of ids.
        messages = [*item.chat.messages, *item.rejected.messages] if item.rejected else item.chat.messages
        return 4 * sum([len(each.content) + len(each.input or "") + 64 for each in messages])
    return sum(map(len, item.texts)) if item.tokens is None else len(item.tokens)


def encode_items(group: list[tuple[Item, int]], tokenizer: Tokenizer, class_at: int) -> list[Example]:
    """Tokenizes records, each given with the number of its class."""
    chats, drafts = [], []
    for item, _ in group:
        for chat in (each for each in (item.chat, item.rejected) if each and _has_target(each)):
            try:
                drafts.append(draft(chat, tokenizer))
            except TemplateRefusal as refusal:
                raise item.record.fault(
                    f"{refusal}. Mend the chat, or set data.template to one that suits it."
                ) from None
            chats.append(chat)
    encoded = iter(encode_chats(chats, drafts, tokenizer) if chats else ())
    texts = iter(tokenizer.encode_whole([i.text for i, _ in group if i.text is not None and not i.second_text]))
    pairs = iter(tokenizer.encode_pairs([(i.text, i.second_text) for i, _ in group if i.text and i.second_text]))
    examples = []
    for item, number in group:
        if item.rejected:
            examples.append(Example(*joined(next(encoded)[-1], next(encoded)[-1])))
        elif item.chat:
            own = next(encoded) if _has_target(item.chat) else [(np.zeros(1), np.zeros(1, bool))]
            examples += [_shifted(ids, np.where(learned, ids, IGNORED), n > 0) for n, (ids, learned) in enumerate(own)]
        elif item.tokens is not None and item.labels is not None:
            examples.append(_shifted(item.tokens, item.labels))
        else:
            ids, second = next(pairs) if item.second_text else (next(texts), 0)
            if not len(ids):
                raise item.record.fault("its text has no tokens. Remove the record.")
            (targets := np.full(len(ids), IGNORED))[class_at] = number
            examples.append(Example(ids, targets, np.arange(len(ids)) >= len(ids) - second if second else None))
    return examples


def _has_target(chat: Chat) -> bool:
    return any(message.learned for message in chat.messages)


def _shifted(ids: np.ndarray, labels: np.ndarray, is_more: bool = False) -> Example:
    """Returns a next-token example. Tokens after the last target do not affect the loss, so they are dropped."""
    (learned,) = (labels != IGNORED).nonzero()
    last = learned[-1] if len(learned) else 0
    return Example(ids[:last], labels[1 : last + 1], None, is_more)
