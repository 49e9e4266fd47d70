import json
import os
import pty
import re
import subprocess
import sys

import pytest

from tests.support.runs import FTRAIN, ROOT, command, lines, write_spec


def test_inspect_sharding_answers_for_a_7b_model_on_64_devices():
    done = command("inspect-sharding", ROOT / "specs/llama_7b.toml", "mesh.tp=4", "--devices", 64, "--json")
    found = json.loads(done.stdout)
    assert (found["parameters"], found["mesh"]["fsdp"]) == (6_738_415_616, 16)
    down = next(tensor for tensor in found["tensors"] if tensor["path"] == "blocks.31.mlp.down")
    assert down["placements"] == {"fsdp": "Shard(0)", "tp": "Shard(1)"}
    assert (down["axes"], down["local_shape"], down["bytes"]) == (
        ["embed", "mlp"],
        [256, 2752],
        256 * 2752 * 4,
    )


def test_inspect_sharding_folds_blocks_and_fits_80_columns():
    shown = command(
        "inspect-sharding", ROOT / "specs/gpt2_124m.toml", "mesh.pp=2", "mesh.fsdp=2", "--tile", "embed"
    ).stdout
    assert shown.count("mlp.down_bias") == 1 and all(
        each in shown for each in ("stage 1 at pp 1", "a bubble of", "sum tied gradients", " 1,3 ")
    )
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize("argument", ["train.stpes=1", "data.train=\x1b[31mred", "mesh.tp=3"])
def test_wrong_input_gives_status_2_and_one_plain_line(tmp_path, argument):
    done = command("run", write_spec(tmp_path), argument, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert "\x1b" not in done.stderr and not (tmp_path / "runs").exists()


def test_a_terminal_gets_a_live_display_and_the_run_exports(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [*FTRAIN, "run", write_spec(tmp_path), "train.compile=eager"]
    with subprocess.Popen(arguments, stdout=theirs, cwd=tmp_path, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert re.search(r"━.* compiling", shown.decode()) and re.search(r"loss .* tokens/s .* left", shown.decode())
    assert len(lines(tmp_path / "runs/spec")) == 6
    assert command("export", tmp_path / "runs/spec", tmp_path / "hf").returncode == 0
    assert (tmp_path / "hf/model.safetensors").exists()


def test_the_readmes_library_example_runs_under_torchrun(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    done = subprocess.run([*torchrun, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "ckpt/manifest.json").exists()


def test_help_and_a_spec_error_import_no_torch(tmp_path):
    for arguments in (["--help"], ["run", write_spec(tmp_path), "train.stpes=1"], ["plan", "missing.toml"]):
        done = command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert "typer" in done.stderr and not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)


def test_the_program_starts_without_torch():
    code = "import sys, ftrain_cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
