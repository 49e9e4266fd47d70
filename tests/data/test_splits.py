"""Folders, beside Hugging Face's `datasets`."""

import json
import random

import datasets.load
import pytest

import ftrain as ft
from ftrain.data.locating import find_files
from tests.support.sources import tokens

STEMS = [
    "train",
    "training_2",
    "my-train.v1",
    "test",
    "testing",
    "eval_a",
    "val",
    "dev1",
    "valid-0",
    "validation",
    "contest",
    "restrain",
    "part-1",
    "a",
]
FOLDERS = ["", "", "data/", "train/", "test/", "en/train_1/", "dev/", "raw/deep/", ".cache/", "__pycache__/"]
CARDS = [
    {"data_files": "*.jsonl"},
    {"data_files": [{"split": "train", "path": "data/**/*.jsonl"}, {"split": "test", "path": ["test/*"]}]},
    {"data_dir": "data"},
]


@pytest.mark.parametrize("seed", range(30))
def test_a_folder_gives_the_files_that_datasets_picks(tmp_path, seed):
    chance = random.Random(seed)
    folders = chance.sample(FOLDERS, chance.randint(1, 4))
    names = [f"{chance.choice(folders)}{stem}.jsonl" for stem in chance.sample(STEMS, chance.randint(2, 7))]
    names += chance.sample(["notes.txt", "LICENSE", "config.json", "a.jsonl~", "load.py", "train.jsonl.bak"], 2)
    names += ["train.jsonl", "data/train.jsonl", "data/x/b.jsonl", "test/c.jsonl"][: 4 if seed % 3 == 0 else 1]
    names += ["data/train-00000-of-00002.jsonl", "data/test-00000-of-00001.jsonl"] * (seed % 7 == 1)
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"text": "a"}\n')
    card = {"configs": [{"config_name": "default", **CARDS[seed // 3 % 3]}]} if seed % 3 == 0 else {"license": "mit"}
    (tmp_path / "README.md").write_text(f"---\n{json.dumps(card)}\n---\nAbout it.\n")
    theirs = datasets.load_dataset_builder(str(tmp_path), cache_dir=str(tmp_path / ".theirs")).config.data_files
    for split, wanted in (("train", ["train"]), ("valid", ["validation", "test", "train"])):
        if expected := next((theirs[each] for each in wanted if each in theirs), None):
            assert {each.name for each in find_files(str(tmp_path), split).files} == set(expected)
        else:
            with pytest.raises(ft.UserError, match="has no split"):
                find_files(str(tmp_path), split)


def test_a_backup_is_no_data_a_stranger_is_named_and_a_dangling_link_is_an_error(tmp_path):
    for name in ("a.jsonl", "a.jsonl~", "notes.txt"):
        (tmp_path / name).write_text('{"text": "a"}')
    assert tokens(tmp_path) == tokens(tmp_path / "a*") == [97]
    assert find_files(str(tmp_path), "train").left_out == ["notes.txt"]
    (tmp_path / "b.jsonl").symlink_to(tmp_path / "gone")
    for source in (tmp_path, tmp_path / "*.jsonl"):
        with pytest.raises(ft.UserError, match=r"b\.jsonl is a link to nothing"):
            tokens(source)


def test_a_file_that_the_card_lists_must_be_there(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    (tmp_path / "README.md").write_text("---\nconfigs: [{data_dir: ., data_files: [a.jsonl, b.jsonl]}]\n---\n")
    with pytest.raises(ft.UserError, match=r"lists b\.jsonl, which is missing"):
        tokens(tmp_path)
