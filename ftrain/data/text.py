"""Documents, tokenized once and in bounded memory into one cached sequence of tokens."""

import io
import json
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ftrain.data.batching import in_groups
from ftrain.data.cache import cached, mapped
from ftrain.data.columns import Columns
from ftrain.data.fields import Item, items_of_form
from ftrain.data.file import DataFile
from ftrain.data.findings import Findings
from ftrain.data.formats.reading import Reader, not_text
from ftrain.data.progress import Reading
from ftrain.data.tokenizers import Tokenizer
from ftrain.data.tokenizers.base import LAST_GAP

_BLOCK = 1 << 16

Tokenized = tuple[np.ndarray, list[str]]
"""A source's tokens, and the notes about it to show the user."""


class _Block(NamedTuple):
    """A document, or a piece of a long one, as text or as token ids."""

    content: str | np.ndarray
    lead: str = ""
    """The character before this block if it continues a document, and otherwise empty."""
    parted: bool = False
    """Whether the end token goes before this block, to separate it from the previous document."""


def tokenize_documents(readers: Sequence[Reader], tokenizer: Tokenizer, opening: Sequence[int]) -> Tokenized:
    """Tokenizes the readers' documents in order, with `opening` before each text and the end token between texts.

    Records that already hold token ids get nothing added.
    """
    findings = Findings(readers[0].columns, tokenizer, are_examples=False)

    def blocks(reading: Reading) -> Iterator[_Block]:
        started = False
        for reader, raw in reading:
            for document in _documents(reader, raw, findings):
                for block in document:
                    is_new_text = not block.lead and isinstance(block.content, str)
                    yield _Block(block.content, "", True) if started and is_new_text else block
                    started = True

    reading = Reading(readers)
    settings = [readers[0].columns, *(each.format for each in readers)]
    return _cached(settings, reading, tokenizer, opening, blocks(reading), findings.notes)


def tokenize_builtin(tokenizer: Tokenizer) -> Tokenized:
    """Tokenizes the built-in corpus: Python's language reference, then its standard library's top-level modules."""
    from pydoc_data.topics import topics

    modules = sorted(path for path in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py") if path.stem.isidentifier())
    reading = Reading([Reader(DataFile(path, str(path)), "text", Columns()) for path in modules])
    findings = Findings(Columns(), tokenizer, are_examples=False)
    code = (block for each in reading for document in _documents(*each, findings) for block in document)
    return _cached("builtin", reading, tokenizer, (), chain((_Block(topics[n]) for n in sorted(topics)), code), list)


def _cached(
    settings: object,
    reading: Reading,
    tokenizer: Tokenizer,
    opening: Sequence[int],
    blocks: Iterable[_Block],
    notes: Callable[[], list[str]],
) -> Tokenized:
    def write(folder: Path) -> None:
        dtype, tokens = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4"), folder / "tokens"
        tokens.touch()
        with reading.shown():
            for ids in in_groups(partial(_encode, tokenizer, opening), blocks, lambda block: len(block.content)):
                if ids.max(initial=0) > np.iinfo(dtype).max:
                    dtype = _widen(tokens)
                with tokens.open("ab") as out:
                    out.write(ids.astype(dtype).data)
                reading.show()
        (folder / "about.json").write_text(json.dumps({"dtype": dtype.str, "notes": notes()}))

    versions = [each.file.version for each in reading.readers]
    folder = cached(("stream", settings, versions, tokenizer.fingerprint, list(opening)), write)
    about = json.loads((folder / "about.json").read_text())
    return mapped(folder / "tokens", about["dtype"]), about["notes"]


def _widen(tokens: Path) -> np.dtype:
    """Rewrites a file of 16-bit ids as 32-bit, since pre-tokenized records may have ids beyond the tokenizer's."""
    with tokens.open("rb") as narrow:
        tokens.unlink()
        with tokens.open("wb") as wide:
            while part := narrow.read(1 << 24):
                wide.write(np.frombuffer(part, "<u2").astype("<u4").data)
    return np.dtype("<u4")


def _documents(reader: Reader, raw: IO[bytes], findings: Findings) -> Iterator[Iterable[_Block]]:
    def whole_file() -> Iterator[_Block]:
        with reader.file.text(raw) as text:
            for block in _blocks(text, reader.file):
                findings.add_texts(reader.file, [str(block.content)])
                yield block

    if not reader.has_records:
        return iter([whole_file()])
    return map(_blocks_of, items_of_form("stream", reader, raw, findings))


def _blocks_of(item: Item) -> Iterable[_Block]:
    if item.text is not None and len(item.text) > _BLOCK:
        return _blocks(io.StringIO(item.text, newline=""), None)
    return [_Block(item.tokens if item.text is None else item.text)]  # type: ignore[arg-type]


def _blocks(text: IO[str], file: DataFile | None) -> Iterator[_Block]:
    rest = lead = ""
    while block := text.read(_BLOCK):
        if file and "\0" in block:
            raise not_text(file)
        gap = LAST_GAP.match(block)
        cut = gap.end() if gap else len(block)
        yield _Block(rest + block[:cut], lead)
        rest, lead = block[cut:], block[cut - 1]
    if rest:
        yield _Block(rest, lead)


def _encode(tokenizer: Tokenizer, opening: Sequence[int], blocks: list[_Block]) -> np.ndarray:
    """Tokenizes blocks into one array, as if the blocks of each document were a single text.

    Some tokenizers mark the start of a text, so each later block is encoded with the character before it, whose own
    tokens are then dropped.
    """
    texts = iter(tokenizer.encode_all([b.lead + b.content for b in blocks if isinstance(b.content, str)]))
    letters = list({block.lead for block in blocks} - {""})
    leads = dict(zip(letters, tokenizer.encode_all(letters), strict=True))
    end, parts = np.array([] if tokenizer.eos is None else [tokenizer.eos], np.uint32), []
    for content, lead, parted in blocks:
        ids = next(texts) if isinstance(content, str) else content
        if lead:
            own = len(leads[lead])
            ids = ids[own:] if np.array_equal(ids[:own], leads[lead]) else tokenizer.encode_all([str(content)])[0]
        elif opening and isinstance(content, str) and ids[: len(opening)].tolist() != list(opening):
            ids = np.concatenate([np.array(opening, np.uint32), ids])
        parts += [end, ids] if parted else [ids]
    return np.concatenate(parts)
