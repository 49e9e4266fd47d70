import random

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

import ftrain as ft
from ftrain.data import text
from ftrain.data.order import row_numbers
from ftrain.data.rows import StreamRows, as_batch
from ftrain.data.sources import open_stream
from ftrain.data.stream import Stream
from ftrain.data.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")
CLEAN = "Première ligne\nsecond line\n"


def tokens(source, tokenizer=BYTES):
    stream = open_stream(str(source), tokenizer)
    return stream.read(0, len(stream)).tolist()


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
        ("a.jsonl", b"{}", "not plain text"),
    ],
    ids=range(6),
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ft.UserError, match=message):
        tokens(tmp_path / name)


def test_rows_overlap_by_one_token_and_cross_files():
    rows = StreamRows(Stream([np.arange(4), np.arange(4, 9)]), seq_len=3, keep_tail=True)
    batch = as_batch(rows.read(range(rows.count)))
    assert batch["tokens"].tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert batch["targets"].tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, -100]]


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_takes_every_row_once_in_its_own_order(count):
    epochs = [row_numbers(range(n * count, (n + 1) * count), count, seed, True) for seed, n in ((0, 0), (0, 1), (1, 0))]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert count < 16 or len({tuple(each) for each in (*epochs, range(count))}) == 4
