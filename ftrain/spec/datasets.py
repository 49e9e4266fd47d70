"""The spec's [data] as rows for training and validation, checked against the model."""

from dataclasses import dataclass, field
from functools import cached_property

from ftrain.core.errors import UserError
from ftrain.core.keys import seed_of
from ftrain.data.columns import Columns
from ftrain.data.examples import Examples
from ftrain.data.mixture import Mixture
from ftrain.data.pair_rows import PairRows
from ftrain.data.rows import ExampleRows, RandomRows, Rows, StreamRows
from ftrain.data.sources import RANDOM, Source
from ftrain.data.stream import Stream
from ftrain.files.hub import is_hub_dataset
from ftrain.spec.labels import Labels, classes_of
from ftrain.spec.origin import Origin
from ftrain.spec.schema import WeightedSource

_RANDOM_VALID_ROWS = 64

Opened = list[tuple[Source, Stream | Examples | None]]


@dataclass(frozen=True)
class Datasets:
    """A spec's training and validation data, which is opened and tokenized on first use."""

    origin: Origin
    _contents: dict[str, Opened] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def classes(self) -> tuple[str, ...] | None:
        """The names of a classifier's classes, or None for a language model.

        They are the model's own if model.classes states them or the data's labels fit them, and else the data's.
        """
        stated, own = self.origin.spec.model.classes, self.origin.config.classes
        if stated or not self._classifies:
            return own if self._classifies else None
        return classes_of([each for _, each in self.opened("train") if isinstance(each, Examples)], own)

    @cached_property
    def train(self) -> Mixture:
        """The training rows, without any share that data.valid holds out."""
        data, opened = self.origin.spec.data, self.opened("train")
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
        """The validation rows, from their own sources or held out of data.train. It is None if there are none."""
        data = self.origin.spec.data
        if isinstance(data.valid, float):
            opened = [
                (source, each if each is None else each.split(data.valid)[1]) for source, each in self.opened("train")
            ]
        else:
            self._require_labels(opened := self.opened("valid"))
        return Mixture([self._rows("valid", *each) for each in opened], data.seq_len) if opened else None

    @property
    def local_forms(self) -> set[str]:
        """The forms of the training sources, such as "stream" or "classes".

        It reads only their first records, and raises if a source is not on this machine.
        """
        if any("://" in source.name or is_hub_dataset(source.name) for source in self._sources["train"]):
            raise UserError("data.train would have to be fetched.")
        return {source.form for source in self._sources["train"]}

    @cached_property
    def has_bos(self) -> bool:
        """Whether each document of a text stream starts with the BOS token.

        A resumed run keeps the setting that it began with, and a stored spec without data.bos means no BOS.
        """
        spec = self.origin.spec
        if spec.data.bos is not None or not self.origin.tokenizer.opening:
            return bool(spec.data.bos)
        return stored["data"].get("bos", False) if (stored := self.origin.stored_spec) else True

    @property
    def largest_id(self) -> int:
        """The largest token id in the training sources."""
        return max((each.largest for _, each in self.opened("train") if each is not None), default=0)

    def check(self, training: bool = True) -> None:
        """Reads the data, which raises for anything wrong with it."""
        _ = training and self.train, self.valid
        if training:
            self._require_apart()

    def _require_apart(self) -> None:
        trained = {file.version[0] for source in self._sources["train"] for file in source.found.files}
        for file in (file for source in self._sources["valid"] for file in source.found.files):
            if file.version[0] in trained:
                raise UserError(
                    f"{file} is in both data.train and data.valid. Name them apart, or give data.valid a share, "
                    "such as 0.01."
                )

    @property
    def has_pairs(self) -> bool:
        """Whether the training data is preference pairs."""
        return self._sources["train"][0].form == "pairs"

    @property
    def is_endless(self) -> bool:
        """Whether a training source is "random", which has no size and so no epochs."""
        return any(source.name == RANDOM for source in self._sources["train"])

    @property
    def is_text(self) -> bool:
        """Whether any training source goes through the tokenizer, and is not already token ids."""
        return any(source.is_text for source in self._sources["train"])

    @property
    def is_chat(self) -> bool | None:
        """Whether the training data holds conversations. It is None for token ids, which may or may not."""
        chats = any(isinstance(each, Examples) and each.conversational for _, each in self.opened("train"))
        return chats if self.is_text else None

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

    def opened(self, split: str) -> Opened:
        """Returns each source of a split with its tokens, which are None for random data."""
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
        if (source.form == "pairs") != self.has_pairs:
            raise UserError(
                f"{name} has {'no ' * self.has_pairs}`chosen` and `rejected`, unlike the first source of data.train. "
                "Give all sources preference pairs, or none."
            )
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
            labels = Labels(content, self.classes)
            numbers = labels.numbers
            kind = PairRows if self.has_pairs else ExampleRows
            rows = kind(labels.labelled, data.seq_len, data.pack, not data.shuffle, numbers)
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

    def _require_labels(self, opened: Opened) -> None:
        for examples in (each for _, each in opened if isinstance(each, Examples)):
            Labels(examples, self.classes).require_most()
