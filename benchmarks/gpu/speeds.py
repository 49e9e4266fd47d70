"""The table of speeds. Contenders compile side by side, and each is timed while all the others are paused."""

import json
import subprocess
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.gpu.jobs import GIB, JOBS, SPECS


class Figures(NamedTuple):
    tokens_per_second: float
    losses: list[float]
    ready: float
    gib: float

    def __str__(self):
        return f"{self.tokens_per_second:,.0f} tokens/s in {self.gib:.1f} GiB, ready in {self.ready:.0f} s"


def names():
    """Returns "JOB WAY" for each contender. The runs of specs come last, and the whole 7B model last of those."""
    contenders = []
    for name, job in JOBS.items():
        for way in ("ours", *job.peers):
            if way == "liger" and not find_spec("liger_kernel"):
                print(f"{name} liger is left out, since liger-kernel is not installed.")
            else:
                contenders.append(f"{name} {way}")
    return contenders + [f"{name} run" for name in SPECS]


async def run(gpu, name):
    """Returns a contender's figures, or None if it fails."""
    job, way = name.split()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with gpu.process(name, GIB[job], "benchmarks.gpu.contender", job, way, **pipes) as child:
        if not await _read_until(child, b"ready\n"):
            return None
        async with gpu.alone(child):
            child.stdin.write(b"\n")
            answer = await _read_until(child, b'{"tokens_per_second"')
    if not answer:
        return None
    figures = Figures(**json.loads(answer))
    # A contender that does not learn is not doing the work. A sampler reports its count of tokens instead.
    is_sampler = job in JOBS and JOBS[job].task == "sample"
    first, last = figures.losses
    return figures if is_sampler or last < first else None


async def _read_until(child, start):
    async for line in child.stdout:
        if line.startswith(start):
            return line
    return None


def summarize(results):
    print("| Job | Way | Tokens/s | To the fastest peer | Target | Peak GiB | Ready in, s |")
    print("|---" * 7 + "|")
    for name in sorted(results, key=lambda name: list(GIB).index(name.split()[0])):
        job, way = name.split()
        figures = results[name]
        if figures is None:
            print(f"| {job} | {way} | failed | | | | |")
            continue
        ratio = target = ""
        fastest = _fastest_peer(results, job)
        if fastest and way in ("ours", "run"):
            ratio = f"{figures.tokens_per_second / fastest:.2f}"
            target = JOBS[job].target
        speed = f"{figures.tokens_per_second:,.0f}"
        print(f"| {job} | {way} | {speed} | {ratio} | {target} | {figures.gib:.1f} | {figures.ready:.0f} |")


def _fastest_peer(results, job):
    # fp8 is measured against the peer in bf16.
    job = job.removesuffix("-fp8")
    if job not in JOBS:
        return None
    peers = [results.get(f"{job} {way}") for way in JOBS[job].peers]
    return max((figures.tokens_per_second for figures in peers if figures), default=None)
