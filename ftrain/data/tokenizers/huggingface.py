"""Any tokenizer that Hugging Face's library reads, from a tokenizer.json or a bare vocabulary."""

import struct
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash

from ftrain.core.errors import UserError
from ftrain.data.tokenizers.base import LAST_GAP, Tokenizer
from ftrain.data.tokenizers.folder import NAMES, Folder, content_of
from ftrain.files.hub import model_file
from ftrain.files.text import read_text

# Longer texts are encoded in windows, since the library needs over 100 bytes of memory for each character.
_LONG = 1 << 20
WORDS, PIECES, _MERGES = "vocab.txt", "vocab.json", "merges.txt"
_USUAL = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "pad_token": ("[PAD]", "<pad>"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("[MASK]", "<mask>"),
    "unk_token": ("[UNK]",),
}
_ROBERTA = {"bos_token": "<s>", "cls_token": "<s>", "sep_token": "</s>", "unk_token": "<unk>"}


def _built(file: Path, folder: Folder) -> str:
    """Returns the text of a tokenizer.json, building it if `file` is an older BERT or GPT-2 vocabulary."""
    settings = folder.settings
    if file.name == WORDS:
        lowers, strips = settings.get("do_lower_case", True), settings.get("strip_accents")
        return tokenizers.BertWordPieceTokenizer(str(file), lowercase=lowers, strip_accents=strips).to_str()
    if file.name != PIECES:
        return read_text(file)
    merges, spaced = str(model_file(folder.home, _MERGES)), bool(settings.get("add_prefix_space"))
    built = tokenizers.ByteLevelBPETokenizer(str(file), merges, add_prefix_space=spaced)
    usual = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
    built.add_special_tokens([each for each in usual if built.token_to_id(each) is not None])
    if built.token_to_id("<mask>") is not None:
        ends = (("</s>", built.token_to_id("</s>")), ("<s>", built.token_to_id("<s>")))
        built.post_processor = tokenizers.processors.RobertaProcessing(*ends, add_prefix_space=spaced)
    return built.to_str()


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer backed by Hugging Face's `tokenizers` library."""

    def __init__(self, file: Path, home: str) -> None:
        self._folder = Folder(home)
        settings = self._folder.settings
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text := _built(file, self._folder))
        except UserError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{file} is not a Hugging Face tokenizer's file ({error}).") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._text = self._tokenizer.to_str() if self._follow_settings() else text
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        defaults = (
            _ROBERTA if isinstance(self._tokenizer.post_processor, tokenizers.processors.RobertaProcessing) else {}
        )
        ids = {name: self._first_known(settings.get(name), defaults.get(name), *_USUAL.get(name, ())) for name in NAMES}
        self.bos, self.eos, self.pad = ids["bos_token"], ids["eos_token"], ids["pad_token"]
        self.named_tokens = {name: str(self._tokenizer.id_to_token(id)) for name, id in ids.items() if id is not None}
        added = self._tokenizer.get_added_tokens_decoder()
        self.added = frozenset(added)
        self.specials = frozenset(id for id, token in added.items() if token.special or id == self.eos)
        self.identity, self.fingerprint = (
            xxhash.xxh3_64_hexdigest(f"{self.eos} {t}".encode()) for t in (text, self._text)
        )

    def _follow_settings(self) -> bool:
        """Applies the config's added tokens and lower-casing, and returns whether that changed the tokenizer."""
        tokenizer, lowers, changed = self._tokenizer, self._folder.settings.get("do_lower_case"), False
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for id, text, flags in self._folder.added():
            if text not in known:
                changed = tokenizer.add_tokens([tokenizers.AddedToken(text, **flags)]) >= 0
                known.add(text)
            if id is not None and tokenizer.token_to_id(text) != id:
                raise UserError(
                    f"{self._folder.home} lists {text!r:.40} as token {id}, but its vocabulary makes it "
                    f"{tokenizer.token_to_id(text)}. Load and save the tokenizer with transformers."
                )
        normalizer = tokenizer.normalizer
        if isinstance(normalizer, tokenizers.normalizers.BertNormalizer) and lowers == (not normalizer.lowercase):
            normalizer.lowercase, changed = lowers, True
        return changed

    @cached_property
    def template(self) -> str | None:
        return self._folder.template

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        short = iter(_ids(self._tokenizer.encode_batch_fast(_short(texts), add_special_tokens=False)))
        return [next(short) if len(text) <= _LONG else self._in_windows(text)[0] for text in texts]

    def encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        def long(text: str) -> np.ndarray:
            frame = self._tokenizer.encode("a")
            own = [number for number, sequence in enumerate(frame.sequence_ids) if sequence is not None]
            return np.array([*frame.ids[: own[0]], *self._in_windows(text)[0], *frame.ids[own[-1] + 1 :]], np.uint32)

        short = iter(_ids(self._tokenizer.encode_batch_fast(_short(texts))))
        return [next(short) if len(text) <= _LONG else long(text) for text in texts]

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[np.ndarray, int]]:
        """Encodes pairs with the tokenizer's own pair template. Each text is cut at a length that no model reads."""
        found = self._tokenizer.encode_batch([(first[:_LONG], second[:_LONG]) for first, second in pairs])
        starts = ([*each.sequence_ids, 1].index(1) for each in found)
        return [(ids, len(ids) - start) for ids, start in zip(_ids(found), starts, strict=True)]

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        short = map(_located, self._tokenizer.encode_batch(_short(texts), add_special_tokens=False))
        return [next(short) if len(text) <= _LONG else self._in_windows(text) for text in texts]

    def _in_windows(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and offsets of a long text, encoded in windows but as if it were one piece.

        Some tokenizers mark the start of a text, so each later window begins one character early and drops the tokens
        of that character.
        """
        ids, places, start, lead = [], [], 0, 0
        while start < len(text):
            gap = LAST_GAP.match(text, start, start + _LONG) if start + _LONG < len(text) else None
            stop = gap.end() if gap else start + _LONG
            found, offsets = _located(self._tokenizer.encode(text[start - lead : stop], add_special_tokens=False))
            is_own = offsets[:, 1] > (lead or -1)
            ids.append(found[is_own])
            places.append(offsets[is_own] + start - lead)
            start, lead = stop, bool(gap)
        return np.concatenate(ids), np.concatenate(places)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def _write(self, folder: Path) -> dict[str, Any]:
        (folder / "tokenizer.json").write_text(self._text, "utf-8")
        self._folder.copy(folder, *((WORDS,) if self._is_berts else (PIECES, _MERGES, "tokenizer.model")))
        return {"model_input_names": ["input_ids", *["token_type_ids"] * self._is_berts, "attention_mask"]}

    @property
    def _is_berts(self) -> bool:
        return isinstance(self._tokenizer.model, tokenizers.models.WordPiece)

    def _first_known(self, *tokens: str | dict | None) -> int | None:
        ids = (self._tokenizer.token_to_id(content_of(token)) for token in tokens if token)
        return next((id for id in ids if id is not None), None)


def _short(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if len(text) <= _LONG]


def _located(encoding: tokenizers.Encoding) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(encoding))
    return np.array(encoding.ids, np.int64), offsets.reshape(-1, 2)


def _ids(encodings: Sequence[tokenizers.Encoding]) -> list[np.ndarray]:
    # struct.pack is three times as fast as numpy's own conversion of a list.
    return [np.frombuffer(struct.pack(f"{len(each)}I", *each.ids), np.uint32) for each in encodings]
