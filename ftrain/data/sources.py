"""Opens the sources that `data.train` and `data.valid` name, as a stream of tokens or as examples."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from ftrain.core.errors import UserError
from ftrain.data.columns import Columns, Form
from ftrain.data.examples import Examples, tokenize_examples
from ftrain.data.fields import Item, items
from ftrain.data.formats.reading import Reader, readers_for
from ftrain.data.formats.token_files import read_tokens
from ftrain.data.locating import Found, find_files
from ftrain.data.stream import Stream
from ftrain.data.text import tokenize_builtin, tokenize_documents
from ftrain.data.tokenizers import Tokenizer
from ftrain.data.tokens import TokenFile

BUILTIN, RANDOM = "builtin", "random"


@dataclass(frozen=True)
class Source:
    """One named source of data. Finding out its form reads only the start of its files."""

    name: str
    columns: Columns
    split: str = "train"

    @cached_property
    def form(self) -> Form:
        return self._first.form if self._first else "stream"

    @property
    def is_text(self) -> bool:
        """Whether the source holds text that needs a tokenizer, rather than only token ids."""
        if self._first:
            return self._first.tokens is None
        return self.name == BUILTIN or any(reader.format == "text" for reader in self._readers)

    def open(self, tokenizer: Tokenizer, class_at: int = -1, has_bos: bool = True) -> Stream | Examples | None:
        """Returns the source's tokens as a stream or as examples, or None for the source "random"."""
        if self.name in (BUILTIN, RANDOM):
            return Stream(tokenize_builtin(tokenizer)[:1]) if self.name == BUILTIN else None
        if self.form == "stream":
            parts = list(self._parts(tokenizer, tokenizer.opening if has_bos else ()))
            return Stream([tokens for tokens, _ in parts], [note for _, notes in parts for note in notes])
        for reader in self._readers:
            if not reader.has_records and reader.file.head(1 << 10).strip():
                raise UserError(
                    f"{reader.file} is plain text or tokens, and others in {self.name} hold examples. Narrow the "
                    'source with a glob, or mix two: [{path = "...", weight = 1}, ...].'
                )
        return tokenize_examples([each for each in self._readers if each.has_records], self.form, tokenizer, class_at)

    @cached_property
    def found(self) -> Found:
        return Found([], []) if self.name in (BUILTIN, RANDOM) else find_files(self.name, self.split)

    @cached_property
    def _readers(self) -> Sequence[Reader]:
        return readers_for(self.found.files, self.columns) if self.found.files else []

    @cached_property
    def _first(self) -> Item | None:
        for reader in (reader for reader in self._readers if reader.has_records):
            with reader.open() as raw, closing(reader.records(raw)) as records:
                if first := next(items(records, self.columns), None):
                    return first
        return None

    def _parts(
        self, tokenizer: Tokenizer, opening: Sequence[int]
    ) -> Iterator[tuple[np.ndarray | TokenFile, list[str]]]:
        indexes = {r.file.name.rpartition(".")[0]: r.file for r in self._readers if r.file.suffix == ".idx"}
        rest = [reader for reader in self._readers if reader.file.suffix != ".idx"]
        for stem in indexes.keys() - {reader.file.name.rpartition(".")[0] for reader in rest}:
            raise UserError(f"{indexes[stem]} is an index, and its {stem}.bin is missing. Put the two side by side.")
        for are_tokens, run in groupby(rest, key=lambda reader: reader.format == "tokens"):
            if are_tokens:
                yield from (
                    (read_tokens(each.file, indexes.get(each.file.name.rpartition(".")[0])), []) for each in run
                )
            else:
                yield tokenize_documents(list(run), tokenizer, opening)
