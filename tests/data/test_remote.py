"""URLs and the hub, against a server on the loopback."""

import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import huggingface_hub
import pytest

import ftrain as ft
from ftrain.core.redaction import redacted
from tests.support.runs import contents, invoke, run, write_spec
from tests.support.sources import tokens

COMMIT = "c" * 40


class Handler(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{abs(hash(self.path))}"')
        super().end_headers()

    def log_message(self, *arguments): ...


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("FTRAIN_CACHE", str(tmp_path / "ours"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_url_is_fetched_again_when_it_changes(tmp_path, address):
    for age, content in enumerate(("one", "two")):
        (tmp_path / "a.csv").write_text(f"text\n{content}\n")
        os.utime(tmp_path / "a.csv", (age * 100, age * 100))
        assert tokens(f"{address}/a.csv?raw=1") == list(content.encode())
    with pytest.raises(ft.UserError, match=r"Cannot fetch .*missing"):
        tokens(f"{address}/missing.txt")


def test_a_stores_folder_and_glob_are_read_in_order():
    fsspec.filesystem("memory").pipe({"/corpus/b.txt": b"b", "/corpus/a.txt": b"a", "/corpus/.hidden": b"x"})
    assert tokens("memory://corpus") == tokens("memory://corpus/*.txt") == [97, 257, 98]


CONFIGS = [
    {"config_name": name, "data_files": [{"split": "train", "path": f"{name}/train-*"}]} for name in ("en", "fr")
]


@pytest.mark.parametrize(
    ("configs", "choice", "split", "expected"),
    [
        (None, "", "valid", "en/test.jsonl"),
        (None, ":test", "train", "en/test.jsonl"),
        (CONFIGS[:1], "", "train", "en/train-0.jsonl"),
        (CONFIGS, ":fr:train", "train", "fr/train-0.jsonl"),
        (CONFIGS, "@v1.0:fr:train", "train", "fr/train-0.jsonl"),
        (CONFIGS, "", "train", None),
    ],
)
def test_a_hub_dataset_gives_the_files_of_one_config_and_split_and_then_needs_no_hub(
    tmp_path, address, monkeypatch, configs, choice, split, expected
):
    names = ["README.md", "en/train-0.jsonl", "en/test.jsonl", "fr/train-0.jsonl"]
    about = {"id": "owner/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
    files = {f"datasets/owner/set/resolve/{COMMIT}/{name}": {"text": name} for name in names}
    api = "api/datasets/owner/set" + "/revision/v1.0" * ("@" in choice)
    for name, content in (files | {api: about | {"cardData": {"configs": configs}}}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    hub = huggingface_hub.HfApi(endpoint=address, token=False)
    monkeypatch.setattr(huggingface_hub, "dataset_info", hub.dataset_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(hub.hf_hub_download, cache_dir=tmp_path / "cache"))
    if expected:
        assert bytes(tokens(f"owner/set{choice}", split=split)).decode() == expected
        (tmp_path / api).unlink()
        assert bytes(tokens(f"owner/set{choice}", split=split)).decode() == expected
    else:
        with pytest.raises(ft.UserError, match="has the configs en, fr"):
            tokens("owner/set")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host/a.txt", "https://***@host/a.txt"),
        ("https://token@host:8080/a?X-Amz-Signature=ab%2F&raw=1", "https://***@host:8080/a?X-Amz-Signature=***&raw=1"),
        ("s3://key:se/cr+et@bucket/run", "s3://key:***@bucket/run"),
        ("sftp://me:p@ss@host/a", "sftp://me:***@host/a"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(url, shown):
    assert redacted({"key": [f"See {url}."]}) == {"key": [f"See {shown}."]} and redacted(shown) == shown


def test_a_urls_secrets_reach_no_file_and_no_message(tmp_path, address, monkeypatch, capsys):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    spec, source = write_spec(tmp_path), f"data.train={address.replace('//', '//me:hunter2@')}/text.txt?sig=hunter2"
    monkeypatch.setattr("sys.argv", ["ftrain", source])
    out = run(spec, "run", source, "log.wandb=mine", "train.stop_at=3")
    with pytest.raises(ft.UserError, match="lacks its secret"):
        invoke("run", out / "spec.toml")
    assert "Resuming" in invoke("run", out / "spec.toml", source, "train.stop_at=4")
    with pytest.raises(ft.UserError, match="Cannot fetch") as refusal:
        run(spec, "other", source.replace("text", "missing"))
    assert not [name for name, content in contents(tmp_path).items() if b"hunter2" in content]
    assert "hunter2" not in f"{refusal.value} {capsys.readouterr()}"
