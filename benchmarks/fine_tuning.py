"""LoRA on SmolLM2-135M-Instruct, through `ftrain run` and through TRL, in turns. Padding does not count."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.cells import Cell
from benchmarks.compare import SAME_ALLOCATOR
from benchmarks.contenders import floor
from benchmarks.turns import median_seconds
from ftrain.backends.cpu.host import onednn_is_faster_and_exact
from ftrain.data.mixture import real_tokens
from ftrain.spec.loading import spec_from
from ftrain.spec.resolving import resolve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 2


def peak_and_output(command, environment=None):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1"}
        process = subprocess.Popen(command, stdout=out, stderr=errors, env=os.environ | quiet | (environment or {}))
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0), errors.seek(0)
        if status:
            sys.exit(errors.read()[-3000:])
        return usage.ru_maxrss / 2**20, out.read()


def ours(options):
    with tempfile.TemporaryDirectory() as out:
        spec = Path(out, "spec.toml")
        spec.write_text(f'model.weights = "{MODEL}"\nlora = {{}}\ntrain = {{batch = 2, steps = {options.steps}}}')
        peak, _ = peak_and_output(
            [
                sys.executable,
                "-m",
                "ftrain_cli",
                "run",
                spec,
                f"out={out}/run",
                f"data.train={options.data}",
                f"mesh.dp={options.ranks}",
            ]
        )
        lines = list(map(json.loads, Path(out, "run/metrics.jsonl").read_text().splitlines()))
        peak = max(peak, *(line["memory_gib"] for line in lines))
        return peak, [(line["tokens_per_second"] * line["step_seconds"], line["step_seconds"]) for line in lines]


def trl(options, variant, host_settings):
    products = "bf16" if host_settings and onednn_is_faster_and_exact() else "ieee"
    arguments = [MODEL, options.data, variant, str(options.steps), products]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={options.ranks}",
    ]
    command = [
        options.peers_python,
        *launcher * (options.ranks > 1),
        "-m",
        "benchmarks.contenders.trl_lora",
        *arguments,
    ]
    threads = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // options.ranks)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    peak, output = peak_and_output(command, threads | (SAME_ALLOCATOR if host_settings else {}))
    return peak, json.loads(output.splitlines()[-1])


def products_alone(options):
    """For as many tokens and targets as ftrain's steps have, with frozen weights and chats of the mean length."""
    spec = {
        "out": "unused",
        "model": {"weights": MODEL},
        "data": {"train": options.data},
        "train": {"steps": options.steps, "batch": 2},
    }
    job = resolve(spec_from(spec, ()))
    batches = [job.train_batch(step) for step in range(options.steps)]
    tokens, targets = sum(map(real_tokens, batches)), sum(int((each["targets"] >= 0).sum()) for each in batches)
    cell = Cell(576, 30, 49152, 8, tokens // options.steps // 8, kv_heads=3, products=2, targets=targets / tokens)
    seconds = median_seconds({"floor": partial(floor.build(cell, ""), None, None)}, 5)["floor"]
    return 0, [(cell.rows * cell.length, seconds)] * options.steps


CONTENDERS = {
    "ftrain": ours,
    "TRL, defaults": lambda options: trl(options, "defaults", False),
    "TRL, padding-free": lambda options: trl(options, "padding-free", False),
    "TRL, padding-free, our host settings": lambda options: trl(options, "padding-free", True),
    "TRL, packed, our host settings": lambda options: trl(options, "packed", True),
    "The floor": products_alone,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Alpaca's fields as .json, or chats as .jsonl")
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--ranks", type=int, default=1, help="of data parallelism")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(CONTENDERS)), help="counted from 0")
    options, found, peaks = parser.parse_args(), defaultdict(list), {}
    for _ in range(options.rounds):
        for name in (list(CONTENDERS)[number] for number in options.only):
            peaks[name], steps = CONTENDERS[name](options)
            found[name] += steps[WARM_UP:]
    for name, steps in found.items():
        speed, size = median(tokens / seconds for tokens, seconds in steps), median(tokens for tokens, _ in steps)
        print(f"| {name} | {speed:,.0f} tokens/s | {size:.0f} tokens a step | {peaks[name]:.2f} GiB |")
