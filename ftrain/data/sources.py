"""What `data.train` and `data.valid` can name, as one stream of tokens."""

import glob
from itertools import groupby
from pathlib import Path

import numpy as np

from ftrain.core.errors import UserError
from ftrain.data.stream import Stream
from ftrain.data.text import tokenize_builtin, tokenize_files
from ftrain.data.token_files import read_token_file
from ftrain.data.tokenizer import Tokenizer

BUILTIN, RANDOM = "builtin", "random"

# Read as text, these would train a model on their markup without a word of warning.
_NOT_PLAIN = {
    ".json",
    ".jsonl",
    ".ndjson",
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".gz",
    ".zst",
    ".zip",
    ".xz",
    ".bz2",
}


def open_stream(source: str, tokenizer: Tokenizer) -> Stream:
    if source == BUILTIN:
        return Stream([tokenize_builtin(tokenizer)])
    parts: list[np.ndarray] = []
    opened = [(file, read_token_file(file)) for file in find_files(source)]
    for is_text, run in groupby(opened, key=lambda pair: pair[1] is None):
        files, arrays = zip(*run, strict=True)
        parts += [tokenize_files(files, tokenizer)] if is_text else arrays
    return Stream(parts)


def is_text(source: str) -> bool:
    return source == BUILTIN or (source != RANDOM and any(read_token_file(f) is None for f in find_files(source)))


def find_files(source: str) -> list[Path]:
    """A file, all that a folder holds, or a glob's matches, sorted. Hidden files are left out."""
    matches = [source] if Path(source).exists() else glob.glob(source, recursive=True)
    inside = [name for match in matches for name in glob.glob(f"{glob.escape(match)}/**", recursive=True)]
    files = sorted({path for path in map(Path, [*matches, *inside]) if path.is_file()})
    if not files:
        raise UserError(f'No file matches {source}. Give a file, a folder, a glob, "builtin" or "random".')
    for file in files:
        if file.suffix.lower() in _NOT_PLAIN:
            raise UserError(f"{file} is not plain text or tokens, which are what ftrain reads. Save its text as .txt.")
    return files
