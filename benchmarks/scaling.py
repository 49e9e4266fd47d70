"""ftrain against itself: time to start, compile time by depth, activations by cp and remat, and loss by precision."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.cells import Cell
from benchmarks.contenders import ours
from benchmarks.isolated import isolated
from benchmarks.turns import median_seconds, seconds_of

RUN_TINY = [sys.executable, "-m", "ftrain_cli", "run", Path(__file__).parents[1] / "specs" / "tiny.toml"]


def stepper(cell):
    step = ours.build(cell, "")
    rows = torch.randint(cell.vocab, (cell.rows, cell.length + 1), generator=torch.Generator().manual_seed(0))
    return lambda: step(rows[:, :-1], rows[:, 1:])


def first_step(layers):
    started = time.perf_counter()
    step = stepper(Cell(64, layers, 259, 8, 64))
    step()
    cold = time.perf_counter() - started
    with torch.compiler.set_stance("fail_on_recompile"):
        return cold - median(seconds_of(step) for _ in range(3))


def depth():
    found = {4: [], 32: []}
    for layers in (4, 32, 32, 4):
        with tempfile.TemporaryDirectory() as cache:
            found[layers] += isolated(
                first_step, layers, environment={"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
            )
    for layers, each in found.items():
        print(f"cold compile, {layers} layers: {' and '.join(f'{x:.1f}' for x in each)} s")
    print(f"ratio {mean(found[32]) / mean(found[4]):.2f}; no later step compiled")


def start():
    """From the command to the line of its first step."""
    for mesh in ([], ["mesh.fsdp=2"]):
        with tempfile.TemporaryDirectory() as scratch:
            seconds, environment = [], os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/cache", "TMPDIR": scratch}
            for number in range(3):
                started, command = time.perf_counter(), [*RUN_TINY, f"out={scratch}/{number}", "train.stop_at=1", *mesh]
                with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as run:
                    seconds += [time.perf_counter() - started for line in run.stdout if "tokens/s" in line]
            kernels = len(list(Path(scratch).rglob("*.so")))
        print(
            f"{' '.join(['tiny.toml', *mesh])}: {seconds[0]:.1f} s cold, {mean(seconds[1:]):.1f} s warm; "
            f"{kernels} libraries compiled"
        )


def step_memory(step):
    """The most MiB of tensors that a step holds beyond the state: activations, and gradients as they come."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(accumulate(event.nbytes() for event in events)) / 2**20


def warm_memory(cell):
    step = stepper(cell)
    step()
    return step_memory(step)


def context():
    one, two = (max(isolated(warm_memory, Cell(256, 8, 32000, 1, 8192, {"cp": cp}), ranks=cp)) for cp in (1, 2))
    print(f"one row of 8,192 tokens: {one:.0f} MiB on one rank, {two:.0f} MiB on cp 2, ratio {two / one:.2f}")


def remat():
    steps = {name: stepper(Cell(256, 16, 32000, 16, 256, remat=name)) for name in ("none", "selective", "full")}
    found = {name: (step_memory(steps[name]), seconds) for name, seconds in median_seconds(steps, 5).items()}
    most, least = found["none"]
    for name, (size, took) in found.items():
        print(f"remat {name}: {size:.0f} MiB ({size / most:.2f}), {took:.2f} s ({took / least:.2f})")


def precision():
    losses = {}
    small = [
        "model.layers=2",
        "model.width=64",
        "data.seq_len=64",
        "train.steps=200",
        "eval.rows=256",
        "train.compile=false",
    ]
    for name in ("fp32", "bf16", "bf16-pure", "fp16", "fp8"):
        with tempfile.TemporaryDirectory() as out:
            command = [*RUN_TINY, f"out={out}", f"train.precision={name}", *small]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            results = json.loads(Path(out, "results.json").read_text())
        losses[name] = results["final_loss"], results["final_valid_loss"]
        shown = (f"{x:.4f} ({x / exact - 1:+.2%})" for x, exact in zip(losses[name], losses["fp32"], strict=True))
        print(
            f"{name}: training and validation loss {', '.join(shown)}; {results['skipped']} steps skipped", flush=True
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, depth, context, remat, precision)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    for chosen in parser.parse_args().parts:
        parts[chosen]()
