"""Every code block, link and file name of the README and the manual."""

import re
import shlex
import shutil
import subprocess
import tomllib

import pytest

import ftrain as ft
from ftrain.backends.hardware import hardware_named
from ftrain.spec.loading import spec_from
from tests.support import library
from tests.support.outside import random_transformers_model
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, invoke, write_spec
from tests.support.sources import chat, chat_tokenizer, write_records

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language, slow=()):
    """The `slow` pages wait for --thorough."""
    pages = [page for page in PAGES if blocks(page, language)]
    params = [pytest.param(page, id=page.name, marks=[pytest.mark.thorough] * (page.stem in slow)) for page in pages]
    return pytest.mark.parametrize("page", params)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", re.sub(r"\]\(.*?\)", "", each)).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_architecture_page_has_the_real_folders_and_files():
    text = prose(ROOT / "docs/architecture.md")
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    assert re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE) == layers
    for name in re.findall(r"`([a-z0-9_/]+\.py)`", text):
        assert (ROOT / "ftrain" / name).exists() or (ROOT / name).exists(), name


@pytest.mark.parametrize("module", ["nn", "objectives", "optim"])
def test_the_reference_has_every_public_name(module):
    text = prose(ROOT / "docs/reference.md")
    public = [name for name, each in vars(getattr(ft, module)).items() if callable(each)]
    assert not [name for name in public if not re.search(rf"`{name}[(`]", text)]


@pages_with("python")
def test_a_pages_python_runs_on_two_ranks(page, tmp_path):
    script = "\n".join(['__name__ = "__main__"', *blocks(page, "python")])
    assert on_ranks(2, library.execute, script, tmp_path) == [None, None]


@pages_with("toml")
def test_a_pages_toml_is_accepted(page, tmp_path):
    least = {"out": "run", "model": {"name": "llama"}, "data": {"train": "builtin"}, "train": {"steps": 1}}
    for block in blocks(page, "toml"):
        if "like" in (table := tomllib.loads(block)):
            (tmp_path / "figures.toml").write_text(block)
            assert hardware_named(str(tmp_path / "figures.toml")).name == "figures"
        else:
            assert spec_from(least | table, ())


@pytest.fixture
def miniature(tmp_path, monkeypatch):
    """A folder in which the specs and files that the pages name exist, each as small as it can be."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    (specs := tmp_path / "specs").mkdir()
    tiny = write_spec(specs).read_text()
    chat_tokenizer(specs / "base")
    base = random_transformers_model("llama2")
    base.resize_token_embeddings(259, mean_resizing=False)
    base.save_pretrained(specs / "base")
    write_records(tmp_path / "my_instructions.json", [chat("a", "b"), chat("c", "d")])
    tuning = (
        'model.weights = "base"\nlora = {}\ntrain.steps = 1\ndata = '
        '{train = "../my_instructions.json", valid = 0.5, seq_len = 32}'
    )
    wide = (
        tiny.replace("batch = 12", "batch = 1024").replace("layers = 2", "layers = 1").replace("heads = 4", "heads = 2")
    )
    for name, content in {
        "../tiny": tiny,
        "tiny": tiny,
        "llama_7b": wide,
        "chat": tuning,
        "instructions_lora": tuning,
    }.items():
        (specs / f"{name}.toml").write_text(content)
    shutil.copy(specs / "text.txt", tmp_path)


@pages_with("sh", slow=("checkpoints", "from-torchtitan", "layouts", "specs", "weights"))
def test_a_pages_commands_run_in_miniature(page, miniature):
    """Those that install, or start a benchmark or other machines, are only checked for being understood."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "ftrain" and arguments[0] in ("run", "verify") and "mesh." in line:
            arguments = [each for each in arguments if not each.startswith("mesh.")]
        if program == "ftrain" and arguments[0] == "init":
            assert (ROOT / "specs" / f"{arguments[1]}.toml").exists()
        elif program == "ftrain":
            assert invoke(*arguments)
        elif program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
        elif program == "python":
            assert (ROOT / arguments[1].replace(".", "/")).with_suffix(".py").exists()
        else:
            assert program in ("", "torchrun", "sbatch", "pip"), line
