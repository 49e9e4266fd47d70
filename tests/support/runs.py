"""Small runs through the trainer: in this process, on pooled ranks, or through the real command."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from ftrain_cli.main import app
from typer.testing import CliRunner

from ftrain.checkpoint.history import newest_checkpoint
from ftrain.checkpoint.loading import stored_tensors
from ftrain.checkpoint.manifest import read_manifest
from ftrain.checkpoint.storage import locate
from ftrain.plan.mesh import Mesh
from ftrain.spec.loading import load_spec
from ftrain.spec.resolving import resolve
from ftrain.trainer.loop import train
from tests.support.ranks import on_ranks

ROOT = Path(__file__).resolve().parents[2]
FTRAIN = [sys.executable, "-m", "ftrain_cli"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
DIVERGING = "optimizer.lr=1e30", "train.max_skips=2"

SPEC = """
[model]
name = "llama"
layers = 2
width = 16
heads = 4

[data]
train = "text.txt"
seq_len = 8

[train]
steps = 6
batch = 12
compile = false
device = "cpu"

[optimizer]
lr = 0.01
warmup = 2
"""


def write_spec(folder, rows=48):
    """With the default rows, an epoch is four steps."""
    letters = np.random.default_rng(0).choice(list("abcdefgh \n"), rows * 8 + 1)
    (folder / "text.txt").write_text("".join(letters))
    (folder / "spec.toml").write_text(SPEC)
    return folder / "spec.toml"


class NoSignals(threading.Event):
    def __bool__(self):
        return False

    def quit_on_request(self): ...


def _train(spec):
    train(resolve(spec), NoSignals())


def run(spec_file, out, *overrides):
    """`out` is a folder beside the spec, or a URL."""
    out = out if "://" in out else spec_file.parent / out
    spec = load_spec(spec_file, [f"out={out}", *overrides])
    on_ranks(Mesh(**spec.mesh.model_dump()).over(1).size, _train, spec)
    return locate(out)


def leave_after_six(state, facts):
    if state.step == 6:
        os._exit(0)


def command(*arguments, **options):
    return subprocess.run([*FTRAIN, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def start(*arguments, launcher=FTRAIN, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([*launcher, *map(str, arguments)], text=True, start_new_session=True, **pipes, **options)


def ranks_of(launcher):
    """Only ranks have connections."""
    ranks = []
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(launcher.pid).children(recursive=True)
        ranks = sorted((each for each in family if each.net_connections("tcp")), key=lambda each: each.pid)
    return ranks


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


def lines(out, having="loss"):
    metrics = out / "metrics.jsonl"
    whole = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [line for line in map(json.loads, whole) if having in line]


def curve(out):
    return [[line.get(name) for name in ("step", "loss", "grad_norm", "lr", "tokens")] for line in lines(out)]


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def saved(out):
    folder = newest_checkpoint(locate(out))
    tensors = stored_tensors(folder, read_manifest(folder))
    return {path: stored.whole(torch.float64) for path, stored in tensors.items()}


def assert_same_run(found, expected, tolerance=0.0):
    np.testing.assert_allclose(curve(found), curve(expected), rtol=0, atol=tolerance)
    torch.testing.assert_close(saved(found), saved(expected), rtol=0, atol=tolerance)


def invoke(*arguments, status=0, input=None):
    """A command's output, from this process. Signals stay pytest's."""
    with mock.patch("ftrain.launch.tasks.StopRequest", NoSignals):
        result = CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def fail_at_three(state, facts):
    if state.step == 3 and (not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1):
        raise ZeroDivisionError("in the hook")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def two_agents(*arguments, **options):
    """Of one rank each, which may be restarted once."""
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--max-restarts=1"]
    return [start(*arguments, launcher=[*TORCHRUN, *meeting], **options) for _ in range(2)]
