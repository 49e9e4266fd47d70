"""The spec's [data] as rows for training and validation, checked against the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ftrain.core.errors import UserError
from ftrain.core.keys import seed_of
from ftrain.core.model import IGNORED
from ftrain.data.classes import class_number, class_order, may_mean_none, real_labels, stray_label
from ftrain.data.columns import Columns
from ftrain.data.examples import Examples
from ftrain.data.findings import require_few
from ftrain.data.mixture import Mixture
from ftrain.data.rows import ExampleRows, RandomRows, Rows, StreamRows
from ftrain.data.sources import RANDOM, Source
from ftrain.data.stream import Stream
from ftrain.files.hub import is_hub_dataset
from ftrain.spec.origin import Origin
from ftrain.spec.schema import WeightedSource

_RANDOM_VALID_ROWS = 64

Opened = list[tuple[Source, Stream | Examples | None]]


@dataclass(frozen=True)
class Datasets:
    origin: Origin
    _contents: dict[str, Opened] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def classes(self) -> tuple[str, ...] | None:
        """The model's own, if they are stated or the data's labels fit them; else the data's."""
        stated, own = self.origin.spec.model.classes, self.origin.config.classes
        if stated or not self._classifies:
            return own if self._classifies else None
        examples = [each for _, each in self._opened("train") if isinstance(each, Examples)]
        found = {name: place for each in examples for name, place in (each.classes or {}).items()}
        labels = real_labels(found)
        if own and all(class_number(name, own) is not None for name in labels):
            return own
        if stray := stray_label(labels):
            raise UserError(
                f"{found[stray]}: the label {stray!r:.60} is no integer, as others are. Mend it, or set model.classes."
            )
        if len(classes := class_order(labels)) < 2:
            raise UserError(f"data.train has the classes {list(classes)}, and needs two or more. Check its labels.")
        return classes

    @cached_property
    def train(self) -> Mixture:
        data, opened = self.origin.spec.data, self._opened("train")
        if not data.pack and not any(isinstance(each, Examples) for _, each in opened):
            raise UserError(
                "data.pack = false gives each example a row, and data.train is a stream of text. Remove it."
            )
        self._require_labels(opened)
        if isinstance(data.valid, float):
            opened = [(source, each if each is None else each.split(data.valid)[0]) for source, each in opened]
        weights = [each.weight for each in data.train if isinstance(each, WeightedSource)]
        if len(opened) > 1 and not weights and self.is_endless:
            raise UserError('"random" data has no size, so a mix with it needs weights: [{path = "...", weight = 1}].')
        return Mixture([self._rows("train", *each) for each in opened], data.seq_len, weights or None)

    @cached_property
    def valid(self) -> Mixture | None:
        data = self.origin.spec.data
        if isinstance(data.valid, float):
            opened = [
                (source, each if each is None else each.split(data.valid)[1]) for source, each in self._opened("train")
            ]
        else:
            self._require_labels(opened := self._opened("valid"))
        return Mixture([self._rows("valid", *each) for each in opened], data.seq_len) if opened else None

    @property
    def local_forms(self) -> set[str]:
        """Of the training sources, if they are on this machine. It reads only their first records."""
        if any("://" in source.name or is_hub_dataset(source.name) for source in self._sources["train"]):
            raise UserError("data.train would have to be fetched.")
        return {source.form for source in self._sources["train"]}

    @cached_property
    def has_bos(self) -> bool:
        """Whether a stream's documents get it. A run keeps what it began with, and the first release gave none."""
        spec = self.origin.spec
        if spec.data.bos is not None or not self.origin.tokenizer.opening:
            return bool(spec.data.bos)
        return stored["data"].get("bos", False) if (stored := self.origin.stored_spec) else True

    @property
    def largest(self) -> int:
        """Of the ids that are trained on."""
        return max((each.largest for _, each in self._opened("train") if each is not None), default=0)

    def require_apart(self) -> None:
        trained = {file.version[0] for source in self._sources["train"] for file in source.found.files}
        for file in (file for source in self._sources["valid"] for file in source.found.files):
            if file.version[0] in trained:
                raise UserError(
                    f"{file} is in both data.train and data.valid. Name them apart, or give data.valid a share, "
                    "such as 0.01."
                )

    @property
    def is_endless(self) -> bool:
        return any(source.name == RANDOM for source in self._sources["train"])

    @property
    def is_text(self) -> bool:
        return any(source.is_text for source in self._sources["train"])

    @property
    def is_chat(self) -> bool | None:
        """None for ready-made tokens, which may be either."""
        chats = any(isinstance(each, Examples) and each.conversational for _, each in self._opened("train"))
        return chats if self.is_text else None

    def notes(self) -> Iterator[str]:
        """What a person should know before training."""
        seq_len = self.origin.spec.data.seq_len
        yield from self.origin.pretrained.notes if self.origin.pretrained else ()
        for key, mixture in (("train", self.train), ("valid", self.valid)):
            for source, content in self._opened(key):
                if others := source.found.left_out:
                    yield f"data.{key}: {len(others):,} files are of no split or another format, such as {others[0]}."
                yield from (f"data.{key}: {note}" for note in (content.notes if content else ()))
                if content and isinstance(content, Examples):
                    yield from (f"data.{key}: {note}" for note in self._labelled(content)[1])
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
                    f"data.{key}: {overlong:,} overlong examples are cut to their first {seq_len:,} tokens. "
                    f"data.seq_len = {longest} would hold all."
                )
            if unanswered := sum(part.unanswered for part in parts):
                yield f"data.{key}: {unanswered:,} of those are left out, since their prompt alone fills a row."
            if skipped := sum(part.examples.skipped for part in parts):
                yield f"data.{key}: {skipped:,} records have no target, and are left out."
        if self.classes:
            yield f"{len(self.classes):,} classes: {', '.join(self.classes[:20])}{', ...' * (len(self.classes) > 20)}."

    @cached_property
    def _sources(self) -> dict[str, list[Source]]:
        data = self.origin.spec.data
        classify = data.classify if data.classify is not None else self.origin.config.is_classifier or None
        if classify is False and (self.origin.config.is_encoder or self.origin.spec.model.classes):
            raise UserError("data.classify is false, but the model is a classifier. Remove one or the other.")
        columns = Columns(data.columns, classify, data.ignore)

        def sources(split: str) -> list[Source]:
            given = getattr(data, split)
            names = [given] if isinstance(given, str) else given if isinstance(given, list) else []
            return [Source(getattr(each, "path", each), columns, split) for each in names]

        return {split: sources(split) for split in ("train", "valid")}

    @cached_property
    def _classifies(self) -> bool:
        stated = self._sources["train"][0].columns.classify
        return self._sources["train"][0].form == "classes" if stated is None else stated

    def _opened(self, split: str) -> Opened:
        if split not in (known := self._contents):
            class_at = 0 if self.origin.config.is_encoder else -1
            tokenizer = self.origin.tokenizer
            known[split] = [(each, each.open(tokenizer, class_at, self.has_bos)) for each in self._sources[split]]
        return known[split]

    def _rows(self, key: str, source: Source, content: Stream | Examples | None) -> Rows:
        spec, vocab, validating = self.origin.spec, self.origin.config.vocab, key == "valid"
        data, name = spec.data, f"data.{key} ({source.name if source.split == key else spec.data.valid})"
        if (source.form == "classes") != self._classifies:
            has = "no texts with labels" if self._classifies else "labels"
            raise UserError(f"{name} has {has}, unlike what the model is to learn. Set data.classify, or data.columns.")
        if content is None:
            return RandomRows(
                seed_of(spec.seed, key), vocab, data.seq_len, _RANDOM_VALID_ROWS if validating else 1 << 60
            )
        rows: Rows
        if isinstance(content, Stream):
            rows = StreamRows(content, data.seq_len, keep_tail=validating)
            lack = (
                f"{len(content)} tokens, too few for one row, which needs {2 if validating else data.seq_len + 1}. "
                f"Give it more text{'' if validating else ', or lower data.seq_len'}"
            )
        else:
            numbers = self._class_numbers(content)
            rows = ExampleRows(self._labelled(content)[0], data.seq_len, data.pack, not data.shuffle, numbers)
            lack = "no example with a target. Give it more, or labels other than -100"
            if rows.unanswered:
                lack = f"no example whose reply begins within {data.seq_len:,} tokens. Raise data.seq_len"
        if not rows.count:
            raise UserError(f"{name} has {lack}.")
        if content.largest >= vocab:
            raise UserError(
                f"{name} holds the token id {content.largest}, but the model's vocabulary has ids 0 to {vocab - 1}. "
                f"Set model.vocab to {content.largest + 1} or more, or use the model's tokenizer."
            )
        return rows

    def _class_numbers(self, examples: Examples) -> list[int] | None:
        if examples.classes is None or self.classes is None:
            return None
        numbers = []
        for name, place in examples.classes.items():
            if (number := class_number(name, self.classes)) is None and not may_mean_none(name):
                known = ", ".join(self.classes[:20])
                raise UserError(
                    f"{place}: the label {name!r:.60} is not among the classes ({known}). "
                    "Mend it, or set model.classes."
                )
            numbers.append(IGNORED if number is None else number)
        return numbers

    def _require_labels(self, opened: Opened) -> None:
        for examples in (each for _, each in opened if isinstance(each, Examples)):
            kept, notes = self._labelled(examples)
            mend = "If that is a class, list it in model.classes; else label them"
            require_few(len(examples) - len(kept), len(examples), " ".join(notes), mend)

    def _labelled(self, examples: Examples) -> tuple[Examples, list[str]]:
        """Without those whose label stands for none, and with a note on them."""
        numbers, places = self._class_numbers(examples) or [], list((examples.classes or {}).items())
        if not (blank := [index for index, number in enumerate(numbers) if number == IGNORED]):
            return examples, []
        kept, shown = examples.without_classes(blank), "; ".join("{!r} in {}".format(*places[n]) for n in blank)
        return kept, [f"{len(examples) - len(kept):,} records have no label, and are left out (first {shown})."]
