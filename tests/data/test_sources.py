import os
import random
import shutil
import struct
import sys

import numpy as np
import pytest
import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers
from xopen import xopen

import ftrain as ft
from ftrain.data import text
from ftrain.data.tokenizers import load_tokenizer
from tests.support.sources import tokens

CLEAN = "Première ligne\nsecond line\n"


def llmc_tokens(magic, version, ids, dtype):
    return np.pad(np.array([magic, version, len(ids)], "<i4"), (0, 253)).tobytes() + np.array(ids, dtype).tobytes()


@pytest.mark.parametrize("content", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n")])
def test_text_as_windows_saves_it_gives_the_clean_tokens(tmp_path, content):
    (tmp_path / "a.TXT").write_bytes(content.encode())
    assert tokens(tmp_path / "a.TXT") == list(CLEAN.encode())


def test_files_of_a_folder_or_glob_join_in_order_with_an_end_token(tmp_path):
    folder = tmp_path / "corpus [1]"
    (folder / "inner").mkdir(parents=True)
    for name, content in {
        "b.txt": "b",
        "a.txt": "a",
        "empty.txt": "",
        "inner/c.txt": "c",
        ".hidden": "x",
    }.items():
        (folder / name).write_text(content)
    assert tokens(folder) == [97, 257, 98, 257, 99]
    assert tokens(tmp_path / "*" / "?.txt") == [97, 257, 98]


def test_the_cache_notices_a_changed_file(tmp_path):
    for content in ("one", "two"):
        (tmp_path / "a.txt").write_text(content)
        assert tokens(tmp_path / "a.txt") == list(content.encode())


@pytest.mark.parametrize("marks_start", [False, True])
def test_tokenizing_in_blocks_equals_tokenizing_whole(tmp_path, monkeypatch, marks_start):
    r = random.Random(0)
    content = "".join(
        r.choice(["to", "be", "or", "né", "12", "."]) + r.choice([" ", " ", "\n", "\n\n", "  "]) for _ in range(3000)
    )
    theirs = tokenizers.Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    theirs.train_from_iterator([content], trainers.BpeTrainer(vocab_size=60, initial_alphabet=list("#")))
    if marks_start:
        theirs.normalizer = normalizers.Prepend("#")
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(content)
    monkeypatch.setattr(text, "_BLOCK", 200)
    assert tokens(tmp_path / "a.txt", load_tokenizer(str(tmp_path))) == theirs.encode(content).ids


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (llmc_tokens(20240520, 1, [1, 65535], "<u2"), [1, 65535]),
        (llmc_tokens(20240801, 7, [65536, 128255], "<u4"), [65536, 128255]),
        (np.array([5, 50256, 7], "<u2").tobytes(), [5, 50256, 7]),
    ],
    ids=["llm.c GPT-2", "llm.c Llama 3", "nanoGPT"],
)
def test_token_files_keep_their_ids(tmp_path, content, ids):
    (tmp_path / "train.bin").write_bytes(content)
    assert tokens(tmp_path / "train.bin") == ids


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.txt", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "not UTF-8"),
        ("a.bin", b"odd", "odd number"),
        ("a.bin", llmc_tokens(20240520, 1, [1, 2], "<u2")[:-2], "should hold 2 tokens"),
        ("a.jsonl", b'{"body": "x"}', "ftrain looks for"),
    ],
    ids=range(6),
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ft.UserError, match=message):
        tokens(tmp_path / name)


@pytest.mark.parametrize("name", ["corpus", "corpus.bin", "corpus.idx", "."])
@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_megatrons_pair_goes_by_any_of_its_names(tmp_path, name, code, dtype):
    ids, size = np.array([1, 2, 3, 60000, 5], dtype), np.dtype(dtype).itemsize
    arrays = np.array([3, 2], "<i4"), np.array([0, 3 * size], "<i8"), np.array([0, 1, 2], "<i8")
    index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, 2, 3) + b"".join(each.tobytes() for each in arrays)
    (tmp_path / "corpus.idx").write_bytes(index)
    ids.tofile(tmp_path / "corpus.bin")
    assert tokens(tmp_path / name) == ids.tolist()
    ids[:4].tofile(tmp_path / "corpus.bin")
    with pytest.raises(ft.UserError, match="should hold 5 tokens"):
        tokens(tmp_path / name)


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
def test_compression_is_told_by_content_and_a_cut_file_is_refused(tmp_path, ending):
    for name, content, ids in (
        ("a.txt", CLEAN.encode() * 50, list(CLEAN.encode()) * 50),
        ("a.bin", np.arange(300, dtype="<u2").tobytes(), list(range(300))),
    ):
        with xopen(packed := tmp_path / f"{name}.{ending}", "wb", threads=0) as out:
            out.write(content)
        (tmp_path / name).write_bytes(packed.read_bytes())
        assert tokens(packed) == tokens(tmp_path / name) == ids
        packed.write_bytes(packed.read_bytes()[:-9])
        with pytest.raises(ft.UserError, match="Cannot unpack"):
            tokens(packed)


def test_a_killed_tokenizing_leaves_nothing_that_is_taken_for_whole(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(CLEAN)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        patch.setattr(os, "fsync", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            tokens(tmp_path / "a.txt")
    assert tokens(tmp_path / "a.txt") == list(CLEAN.encode())


def test_sentencepiece_gives_its_own_ids(tmp_path):
    content = "to be or not to be that is the question\n" * 20
    (tmp_path / "a.txt").write_text(content)
    options = {"vocab_size": 20, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=tmp_path / "a.txt", model_prefix=tmp_path / "tokenizer", **options)
    theirs, ours = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")),
        load_tokenizer(str(tmp_path)),
    )
    assert tokens(tmp_path / "a.txt", ours) == theirs.encode(content, add_bos=True)
    assert ours.decode(ours.encode_all(["to be"])[0].tolist()) == "to be"


def test_llmcs_tokenizer_only_decodes(tmp_path):
    header = np.pad(np.array([20240328, 2, 3, 2], "<i4"), (0, 252)).tobytes()
    (tmp_path / "t.bin").write_bytes(header + b"\2ab\1\xc3\1\xa9")
    tokenizer = load_tokenizer(str(tmp_path / "t.bin"))
    assert (tokenizer.decode([0, 1, 2]), tokenizer.eos) == ("abé", 2)
    with pytest.raises(ft.UserError, match="only decodes"):
        tokenizer.encode_all(["ab"])
