"""The package as it installs outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import ftrain as ft
from tests.support.runs import ROOT, invoke, lines


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_installed_ftrain_writes_its_spec_and_trains(tmp_path, way):
    source = f"git+file://{ROOT}"
    if way == "wheel":
        shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
        (source,) = tmp_path.glob("*.whl")
        modules = {str(file.relative_to(ROOT)) for file in (ROOT / "ftrain").rglob("*.py")}
        assert modules | {"ftrain/py.typed", "ftrain_specs/samples/chats.jsonl"} <= set(
            zipfile.ZipFile(source).namelist()
        )
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        source,
    )
    # Without `site`, the checkout's editable install is out of sight.
    command = [sys.executable, "-S", tmp_path / "site/bin/ftrain"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{tmp_path}/site:{sysconfig.get_path('purelib')}"}}
    call(*command, "init", "tiny", **options)
    call(*command, "run", "tiny.toml", "train.steps=3", "train.compile=false", "eval.rows=1", **options)
    assert len(lines(tmp_path / "runs/tiny")) == 3


def test_init_brings_what_a_spec_names_and_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke("init", "mixture")
    assert "data.train: 19 examples" in invoke("prepare", "mixture.toml")
    (tmp_path / "tiny.toml").write_text("mine")
    with pytest.raises(ft.UserError, match="already here"):
        invoke("init", "tiny")
    assert (tmp_path / "tiny.toml").read_text() == "mine"
