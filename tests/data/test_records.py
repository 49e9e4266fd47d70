import csv
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import ftrain as ft
from ftrain.data.formats import json_files
from tests.support.outside import shared_file
from tests.support.sources import chat, labelled, opened, pairs, spelled, tokens, write_records

RECORDS = [
    {"instruction": 'Say "né", twice', "input": "", "output": "né; né"},
    {"instruction": "Join", "input": "a\nb", "output": "a\tb"},
]
EXPECTED = [
    ('<|bos|>### Instruction:\nSay "né", twice\n\n### Response:né; né', "né; né<|eos|>"),
    ("<|bos|>### Instruction:\nJoin\n\n### Input:\na\nb\n\n### Response:a\tb", "a\tb<|eos|>"),
]


def as_table(separator=",", above=(), names=tuple(RECORDS[0]), below=()):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [*above, names, *(record.values() for record in RECORDS), *below]
    )
    return text.getvalue()


def write_arrow(file, form, *tables):
    if form == "parquet":
        return pyarrow.parquet.write_table(tables[0], file)
    with getattr(pa.ipc, f"new_{form}")(file, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)


TEXTS = {
    "a.json": json.dumps(RECORDS, indent=2),
    "a.jsonl": "\n\n".join(json.dumps({k: v for k, v in each.items() if v}) for each in RECORDS),
    "null.JSONL": "\n".join(json.dumps({k.title(): v or None for k, v in each.items()}) for each in RECORDS),
    "json-by-content": "\n".join(map(json.dumps, RECORDS)),
    "a.csv": as_table(),
    "a.tsv": as_table("\t"),
    "table-by-content.txt": as_table("\t"),
    "semicolons.csv": "sep=;\n" + as_table(";"),
    "title.csv": as_table(above=[["Training data", "", ""], []], below=[["", "", ""], []]),
    "spaces.csv": 'instruction, input, output\n"Say ""né"", twice", , né; né\nJoin, "a\nb", a\tb\n',
    "capitals.CSV": as_table(names=["INSTRUCTION", " Input", "Output "]),
}


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_records_gives_the_same_tokens(tmp_path, name, windows):
    content = "\ufeff" + TEXTS[name].replace("\n", "\r\n") if windows else TEXTS[name]
    (tmp_path / name).write_bytes(content.encode())
    assert spelled(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("form", ["parquet", "file", "stream"])
def test_arrow_holds_records_text_or_tokens(tmp_path, form):
    file = tmp_path / "data"
    write_arrow(file, form, pa.Table.from_pylist(RECORDS))
    assert spelled(file) == EXPECTED
    write_arrow(file, form, pa.table({"tokens": [1, 2, 3], "text": ["a", "", "bc"]}))
    assert tokens(file) == [97, 257, 98, 99]
    ids = {"input_ids": [[0, 5, 70000], [8, 9, 0]], "attention_mask": [[0, 1, 1], [1, 1, 0]]}
    write_arrow(file, form, pa.table(ids))
    assert tokens(file) == [5, 70000, 8, 9]
    write_arrow(file, form, pa.table({"input_ids": [[4, 5, 6, 7]] * 2, "labels": [[4, -100, 6, -100], [-100] * 4]}))
    assert (pairs(file), opened(file).skipped) == ([([4, 5], [-100, 6])], 1)


def test_a_batch_of_flat_tokens_is_a_document(tmp_path):
    write_arrow(tmp_path / "a.arrow", "file", pa.table({"tokens": [1, 2]}), pa.table({"tokens": [3]}))
    assert tokens(tmp_path) == [1, 2, 3]


def test_a_saved_dataset_gives_its_own_files_of_the_right_split_with_their_class_names(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["bad", "good"]}}}})}
    for split in ("train", "test"):
        (folder := tmp_path / split).mkdir()
        (folder / "dataset_info.json").write_text("{}")
        (folder / "state.json").write_text('{"_data_files": [{"filename": "data-0.arrow"}]}')
        for name in ("data-0.arrow", "cache-1.arrow"):
            write_arrow(folder / name, "stream", pa.table({"text": [split], "label": [1]}, metadata=metadata))
    assert [labelled(tmp_path, split=each) for each in ("train", "valid")] == [[("train", "good")], [("test", "good")]]


def test_columns_can_be_named_and_a_label_declined(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"Q": "a", "A": "b", "text": "c", "label": 1.0}])
    assert spelled(file, chosen={"prompt": "q", "completion": "a"})[0][1] == "b<|eos|>"
    other = write_records(tmp_path / "b.jsonl", [{"question": "a", "context": "c", "answer": "b", "tokens": 3}])
    assert "### Input:\nc" in spelled(other)[0][0]
    assert (labelled(file), tokens(file, classify=False)) == ([("c", "1")], [99])


@pytest.mark.parametrize("header", ["", "Review\tLiked\n", "text\tintent\n", "My reviews\n\ntext\tlabel\n"])
def test_two_columns_need_no_header_and_a_quote_in_a_tsv_may_be_text(tmp_path, header):
    rows = [('"Best in town', "yes"), ("No, no", "no"), ('The 12" one', "YES"), ("Fine", "yes"), ("Cold", "no")]
    (tmp_path / "a.txt").write_text(header + "".join(f"{text}\t{label}\n" for text, label in rows))
    assert labelled(tmp_path / "a.txt", classify=True) == [(text, label.lower()) for text, label in rows]


def test_a_label_is_the_same_however_it_is_spelt(tmp_path):
    labels = ["1", "1.0", "1,0", "1e+00", "\uff11", "ne\u0301", "Né"]
    (tmp_path / "a.tsv").write_text("".join(f"a text {n}\t{label}\t\n" for n, label in enumerate(labels)))
    assert [label for _, label in labelled(tmp_path / "a.tsv", classify=True)] == ["1"] * 5 + ["né"] * 2


def test_the_yelp_sentences_are_read_as_they_stand():
    file = shared_file("yelp_labelled.txt")
    assert labelled(file, classify=True) == [tuple(line.split("\t")) for line in file.read_text().splitlines()]


def test_json_is_the_same_wherever_a_block_ends(tmp_path, monkeypatch):
    r = random.Random(0)
    records = [
        {"text": "".join(r.choices('é"\\\n{]😀 ', k=r.randrange(30))), "n": [1e-7, None, True]} for _ in range(99)
    ]
    monkeypatch.setattr(json_files, "_BLOCK", 7)
    for text in (json.dumps(records, indent=1), "\n".join(map(json.dumps, records))):
        assert [each.fields for each in json_files.read_json_records("", io.StringIO(text))] == records


GOOD = json.dumps(RECORDS[0]) + "\n\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"instruction": "a", "output": "b"\n' + GOOD, "line 3: .*not valid JSON"),
        ("a.jsonl", GOOD + '{"instruction": "a"}', "line 3: the record has no output"),
        ("a.jsonl", GOOD + json.dumps(RECORDS[0] | {"images": ["a.png"]}), "line 3: its field 'images' bears on"),
        ("a.jsonl", GOOD + '{"instruction": "a", "output": {"b": 1}}', "line 3: its output is a dict"),
        ("a.jsonl", GOOD + '{"instruction": "a", "output": "\\ud83d"}', "line 3: .*surrogate"),
        ("a.jsonl", GOOD + '{"input": "a", "output": "b"}', "line 3: the record has no instruction"),
        ("a.jsonl", GOOD + '{"text": "a"}', "line 3: the record is a plain document"),
        ("a.jsonl", GOOD + '"words"', "line 3: found"),
        ("a.jsonl", '{"input_ids": [1, 2], "completion_mask": [0, 1]}', "line 1: its field 'completion_mask'"),
        ("a.jsonl", GOOD + '{"messages": [{"role": "robot", "content": "a"}]}', "line 3: message 1 has the role"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "line 1: .*equally long"),
        ("a.jsonl", '{"input_ids": [1, -2]}', "line 1: .*-2"),
        ("a.jsonl", GOOD + '{"text": "\udce9"}', "line 3, is not UTF-8"),
        ("a.json", "[\n" + GOOD, "never closed"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: the row cannot be read"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "is a Git LFS pointer"),
        ("a.csv", "foo;bar\n1;2\n", "its columns are 'foo', 'bar'"),
    ],
    ids=range(18),
)
def test_a_bad_record_is_named_with_its_file_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(ft.UserError, match=f"{name}.*{message}"):
        opened(tmp_path / name)


def test_a_few_unusable_records_are_left_out_with_their_places_and_many_are_refused(tmp_path):
    blank = [RECORDS[0] | {"output": " "}, chat("a"), chat("a", "")]
    found = opened(write_records(tmp_path / "a.jsonl", [RECORDS[0] | {"id": 7, "output": "b"}, *blank]))
    assert len(found) == 1 and found.notes == [
        *(
            f"1 records have {lack}, and are left out ({tmp_path}/a.jsonl, line {line})."
            for line, lack in enumerate(("no output", "no reply", "a blank reply"), 2)
        ),
        "These fields are not read: id.",
    ]
    assert len(opened(write_records(tmp_path / "b.jsonl", RECORDS * 150 + blank * 5))) == 300
    with pytest.raises(ft.UserError, match=r"Too many of 115 records .* no output"):
        opened(write_records(tmp_path / "c.jsonl", RECORDS * 50 + blank * 5))


def test_parquets_other_columns_are_named_and_can_be_declared_idle(tmp_path):
    write_arrow(file := tmp_path / "a.parquet", "parquet", pa.Table.from_pylist([RECORDS[1] | {"id": 1, "image": "a"}]))
    with pytest.raises(ft.UserError, match="'image' bears on"):
        opened(file)
    assert opened(file, ignored=["Image"]).notes == ["These fields are not read: id."]


def test_a_file_is_not_taken_for_what_it_only_resembles(tmp_path):
    (tmp_path / "prose.txt").write_text(prose := "We read the title, text, and notes of it, and all was well.\n")
    assert tokens(tmp_path / "prose.txt") == list(prose.encode())
    (tmp_path / "a.csv").write_text("id,text\n1,Nice\n2,Cold\n3,Good\n4,Long\n5,Fine\n")
    with pytest.raises(ft.UserError, match="its columns are 'id', 'text'"):
        opened(tmp_path / "a.csv", classify=True)
    for dtype, ids in (("<u4", range(1, 99)), ("<u4", range(128_000, 128_100)), ("<i8", range(99)), ("<u2", range(98))):
        np.array(ids, dtype).tofile(file := tmp_path / f"{dtype[1:]}-{ids[0]}.bin")
        assert tokens(file) == list(ids)
