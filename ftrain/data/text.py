"""Text, tokenized once and in bounded memory into a cache that is then memory-mapped."""

import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from platformdirs import user_cache_path

from ftrain.core.errors import UserError
from ftrain.core.files import not_utf8
from ftrain.data.token_files import map_tokens
from ftrain.data.tokenizer import Tokenizer

_BLOCK, _BLOCKS_AT_ONCE = 1 << 16, 32

# The last place that no tokenizer's pattern joins across: after a lone newline, or before a lone space.
_LAST_GAP = re.compile(r".*(?:\S\n(?=\w)|\w(?= \w))", re.DOTALL)


def tokenize_files(files: Sequence[Path], tokenizer: Tokenizer) -> np.ndarray:
    """The files' tokens in order, with the tokenizer's end token between one file and the next."""

    def tokens() -> Iterator[np.ndarray]:
        started = False
        for file in files:
            for number, ids in enumerate(_encode(_blocks(file), tokenizer)):
                if started and number == 0 and tokenizer.eos is not None:
                    yield np.array([tokenizer.eos])
                started = True
                yield ids

    return _cached("files", files, tokenizer, tokens)


def tokenize_builtin(tokenizer: Tokenizer) -> np.ndarray:
    """The running Python's language reference, then the modules at the top of its standard library."""
    from pydoc_data.topics import topics

    modules = sorted(path for path in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py") if path.stem.isidentifier())

    def tokens() -> Iterator[np.ndarray]:
        yield from tokenizer.encode([topics[name] for name in sorted(topics)])
        for module in modules:
            yield from _encode(_blocks(module), tokenizer)

    return _cached("builtin", modules, tokenizer, tokens)


def _cached(
    kind: str, files: Sequence[Path], tokenizer: Tokenizer, tokens: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    stats = [(str(file.resolve()), file.stat()) for file in files]
    versions = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    folder = Path(os.environ.get("FTRAIN_CACHE") or user_cache_path("ftrain")) / "tokens"
    path = folder / xxhash.xxh3_128_hexdigest(repr((kind, versions, tokenizer.fingerprint)).encode())
    dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
    if not path.exists():
        # The cache holds the user's text in another form, so it is theirs alone to read.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _write(path, (ids.astype(dtype) for ids in tokens()))
    return map_tokens(path, dtype)


def _write(path: Path, arrays: Iterable[np.ndarray]) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as out:
            for array in arrays:
                out.write(array.data)
            out.flush()
            os.fsync(out.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _blocks(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            rest = ""
            while block := text.read(_BLOCK):
                if "\0" in block:
                    raise UserError(
                        f"{file} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8; "
                        "if it is a file of tokens, name it *.bin."
                    )
                gap = _LAST_GAP.match(block)
                cut = gap.end() if gap else len(block)
                yield rest + block[:cut]
                rest = block[cut:]
            if rest:
                yield rest
    except UnicodeDecodeError as error:
        raise not_utf8(file, error) from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error


def _encode(blocks: Iterator[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """As if the blocks were one text. Some tokenizers mark a text's start, so each later block is given
    the character before it, whose own tokens are then dropped."""
    before = ""
    while group := list(islice(blocks, _BLOCKS_AT_ONCE)):
        leads = [before, *(block[-1] for block in group[:-1])]
        before = group[-1][-1]
        joined = tokenizer.encode([lead + block for lead, block in zip(leads, group, strict=True)])
        for block, lead, ids in zip(group, tokenizer.encode(leads), joined, strict=True):
            yield ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else tokenizer.encode([block])[0]
