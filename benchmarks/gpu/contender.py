"""One way to train one job, in a process of its own: `python -m benchmarks.gpu.contender JOB WAY`.

It says "ready" when it is warm, waits for a line on standard input, and answers with its figures as JSON.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median

import torch

import ftrain as ft
from benchmarks.gpu.jobs import GIB, JOBS, SPECS
from benchmarks.gpu.peers import DEVICE, plain_peer, transformers_peer
from benchmarks.gpu.tuning import CONTENDERS
from ftrain.launch.tasks import Task, run
from ftrain.spec.loading import load_spec

# Enough for each of the batches to be captured.
_BATCHES, _WARM_UP = 2, 8
_ROUND_SECONDS = 0.5


def ours(job):
    init, step = ft.compile(job.model(), job.optimizer(), donate=True, **job.options)
    states = [init()]

    def train(batch):
        states.append(step(states.pop(), batch))
        return states[0].metrics["loss"]

    return train


def take_turn():
    """Until it has answered, the card and the cores are this process's alone."""
    torch.get_device_module(DEVICE).synchronize()
    print("ready", flush=True)
    sys.stdin.readline()


class _TimedEnoughError(BaseException):
    """Ends a spec's run before it saves, which would take the 7B model longer than all its steps."""


def after_step(state, facts):
    """A spec's hook."""
    if state.step == 1:
        os.environ["FIRST_STEP_AT"] = str(time.time())
    if state.step == _WARM_UP:
        take_turn()
    if state.step == int(os.environ["LAST_STEP"]):
        raise _TimedEnoughError


def through_a_spec(name, overrides):
    """The median of the steps' own times in the run's log, so with its data and its logging."""
    spec, steps, changes = SPECS[name]
    os.environ["LAST_STEP"] = str(_WARM_UP + 2 + steps)
    with tempfile.TemporaryDirectory() as out:
        hook = f"hooks.step={__name__}:after_step"
        settings = [f"out={out}", "eval.rows=1", hook, *changes.split(), *overrides]
        with suppress(_TimedEnoughError):
            run(lambda: (load_spec(spec, settings), Task()))
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if "loss" in line]
    timed = median(line["tokens_per_second"] for line in lines[_WARM_UP + 2 :])
    return timed, [lines[0]["loss"], lines[-1]["loss"]], float(os.environ["FIRST_STEP_AT"])


def contender(job, way):
    if job.task != "train":
        return CONTENDERS[job.task, way](job)
    return ours(job) if way == "ours" else (plain_peer if way.startswith("plain") else transformers_peer)(job, way)


def through_a_loop(job, way):
    train = contender(job, way)
    batches = [job.batch(seed) for seed in range(_BATCHES)]
    batches = cycle(ft.tree.map(torch.Tensor.pin_memory, batches) if DEVICE == "cuda" else batches)
    losses = [float(train(next(batches))) for _ in range(2 if job.task == "sample" else _WARM_UP)]
    ready = time.time()

    def seconds_a_step(steps):
        started = time.perf_counter()
        for _ in range(steps):
            loss = train(next(batches))
        losses.append(float(loss))
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - started) / steps

    take_turn()
    # In whole cycles, so that the two losses are of the same batch.
    steps = _BATCHES * max(1, round(_ROUND_SECONDS / seconds_a_step(_BATCHES) / _BATCHES))
    seconds = median(seconds_a_step(steps) for _ in range(3))
    if os.environ.get("BENCHMARK_PROFILE"):
        print(f"A step takes {1e3 * seconds:.2f} ms.", file=sys.stderr)
        print_profile(lambda: seconds_a_step(_BATCHES), _BATCHES)
    return job.rows * job.length / seconds, [losses[_BATCHES - 1], losses[-1]], ready


def print_profile(work, steps):
    """Prints the milliseconds and the launches of each kernel in one step."""
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
        work()
    kernels = []
    for event in profile.key_averages():
        if event.device_type == torch.profiler.DeviceType.CUDA and not event.is_user_annotation:
            kernels.append((event.device_time_total / 1e3 / steps, event.count / steps, event.key))
    print(f"Kernels take {sum(milliseconds for milliseconds, _, _ in kernels):.2f} ms.", file=sys.stderr)
    for milliseconds, launches, name in sorted(kernels, reverse=True):
        print(f"{milliseconds:8.3f} {launches:6.0f}  {name[:140]}", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=GIB)
    parser.add_argument("way")
    options, started = parser.parse_args(), time.time()
    job = JOBS.get(options.job, JOBS["7b-blocks"])
    overrides = []
    if DEVICE == "cpu":
        # A rehearsal, in miniature.
        sizes = {"layers": 1, "width": 32, "heads": 4, "ffn": 64, "vocab": 300}
        kept = {"kv_heads": 2} if "kv_heads" in job.sizes else {}
        kept |= {"experts": 8, "expert_ffn": 8} if getattr(job.config, "experts", None) else {}
        job = replace(job, sizes=sizes | kept, rows=2, length=16)
        overrides = [f"model.{key}={size}" for key, size in sizes.items()] + ["data.seq_len=16", "train.batch=2"]
    by_spec = options.way == "run"
    speed, losses, ready = through_a_spec(options.job, overrides) if by_spec else through_a_loop(job, options.way)
    gib = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else 0
    print(json.dumps({"tokens_per_second": speed, "losses": losses, "ready": ready - started, "gib": gib}), flush=True)


if __name__ == "__main__":
    main()
