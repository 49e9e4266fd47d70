"""Tokenizers: bytes, Hugging Face's, SentencePiece, and llm.c's, which only decodes."""

from pathlib import Path

from ftrain.core.errors import UserError
from ftrain.data.tokenizers.base import Tokenizer
from ftrain.data.tokenizers.byte_tables import BYTES, LLMC_FILE, ByteTokenizer, LlmcTokenizer, is_llmc_tokenizer
from ftrain.data.tokenizers.huggingface import PIECES, WORDS, HuggingFaceTokenizer
from ftrain.data.tokenizers.sentence_piece import SentencePieceTokenizer
from ftrain.files.hub import model_file

__all__ = ["BYTES", "ByteTokenizer", "Tokenizer", "load_tokenizer", "tokenizer_file"]


def load_tokenizer(source: str, template: str | None = None) -> Tokenizer:
    """Loads a tokenizer from "bytes", a tokenizer's file, a folder that holds one, or a hub name.

    `template`, if given, replaces the tokenizer's own chat template.
    """
    tokenizer = ByteTokenizer() if source == BYTES else _from_files(source)
    if template is not None:
        tokenizer.template = template
    return tokenizer


def _from_files(source: str) -> Tokenizer:
    is_file = Path(source).is_file()
    if (file := Path(source) if is_file else tokenizer_file(source)) is None:
        raise UserError(
            f"Found no tokenizer.json, tokenizer.model or vocab.txt at {source}. "
            'Set data.tokenizer to one, or to "bytes".'
        )
    if is_llmc_tokenizer(file):
        return LlmcTokenizer(file)
    kind = SentencePieceTokenizer if file.suffix.lower() == ".model" else HuggingFaceTokenizer
    return kind(file, str(file.parent) if is_file else source)


def tokenizer_file(source: str) -> Path | None:
    """Returns the main tokenizer file in a folder or hub repository, or None if there is none."""
    names = ["tokenizer.json", "tokenizer.model", WORDS, PIECES, *([LLMC_FILE] if Path(source).is_dir() else [])]
    return next(filter(None, (model_file(source, name) for name in names)), None)
