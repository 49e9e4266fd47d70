"""The GPU tests and the table of speeds, on one card with no network.

Each test and each contender is a process. They run side by side as far as the cores and the card's memory allow,
and all others are paused while a contender is timed. Without a card, the contenders rehearse in miniature.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from benchmarks.gpu.jobs import GIB, JOBS, SPECS

_TEST_GIB, _LARGE_TESTS = 2, {"*ranks*": 6, "*llama_7b*": 77, "*_124m*": 26, "*qwen3_30b*": 22}
_ROOT = Path(__file__).parents[2]


class Card:
    def __init__(self, logs):
        has_card = torch.cuda.is_available()
        self.gib = self.whole = torch.cuda.get_device_properties(0).total_memory / 2**30 - 3 if has_card else 1000
        self.cores, self.logs = len(os.sched_getaffinity(0)), logs
        self.running, self.freed, self.turn = set(), asyncio.Condition(), asyncio.Lock()
        self.unpausable = []

    @asynccontextmanager
    async def process(self, name, gib, *arguments, **pipes):
        gib = min(gib, self.whole)
        async with self.freed:
            await self.freed.wait_for(lambda: gib <= self.gib and self.cores)
            self.gib, self.cores = self.gib - gib, self.cores - 1
        try:
            with self.log(name).open("w") as log:
                async with self.turn:
                    pipes = {"stdout": log, "stderr": log} | pipes
                    child = await asyncio.create_subprocess_exec(sys.executable, "-m", *arguments, **pipes)
                    self.running.add(child)
            try:
                yield child
            finally:
                _signal(child, signal.SIGKILL)
                self.running.discard(child)
                await child.wait()
        finally:
            async with self.freed:
                self.gib, self.cores = self.gib + gib, self.cores + 1
                self.freed.notify_all()

    @asynccontextmanager
    async def alone(self, child):
        # NCCL's kernels would spin on the card for as long as their paused hosts do not answer.
        await asyncio.gather(*map(asyncio.shield, self.unpausable), return_exceptions=True)
        async with self.turn:
            others = self.running - {child}
            for other in others:
                _signal(other, signal.SIGSTOP)
            try:
                # What they have already launched still runs.
                await asyncio.sleep(0.4)
                yield
            finally:
                for other in others:
                    _signal(other, signal.SIGCONT)

    def log(self, name):
        return self.logs / f"{''.join(each if each.isalnum() else '-' for each in name)}.log"


def _signal(child, number):
    with suppress(psutil.NoSuchProcess):
        for each in (
            [own := psutil.Process(child.pid), *own.children(recursive=True)] if child.returncode is None else ()
        ):
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)


async def run_test(card, name):
    gib = next((gib for glob, gib in _LARGE_TESTS.items() if fnmatch(name, glob)), _TEST_GIB)
    async with card.process(name, gib, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", name) as child:
        await child.wait()
    return child.returncode == 0 and b" passed" in card.log(name).read_bytes()


async def run_contender(card, job, way):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with card.process(f"{job} {way}", GIB[job], "benchmarks.gpu.contender", job, way, **pipes) as child:
        while (line := await child.stdout.readline()) and line != b"ready\n":
            pass
        if not line:
            return None
        async with card.alone(child):
            child.stdin.write(b"\n")
            while (line := await child.stdout.readline()) and not line.startswith(b'{"tokens_per_second"'):
                pass
    figures = json.loads(line) if line else None
    # A contender that does not learn is not doing the work. A sampler reports its count of tokens instead.
    return figures if figures and (JOBS[job].task == "sample" or figures["losses"][1] < figures["losses"][0]) else None


def gpu_tests():
    if not torch.cuda.is_available():
        return []
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-m", "gpu", "tests/gpu", "tests/backends"]
    listed = subprocess.run(command, capture_output=True, text=True)
    if listed.returncode:
        sys.exit(listed.stdout + listed.stderr)
    return [line for line in listed.stdout.splitlines() if "::" in line]


def print_table(results):
    print("| Job | Way | Tokens/s | To the fastest peer | Target | Peak GiB | Ready in, s |\n" + "|---" * 7 + "|")
    for (name, way), found in results.items():
        job, peers_of = JOBS[name], name.removesuffix("-fp8")
        peers = [each["tokens_per_second"] for peer in JOBS[peers_of].peers if (each := results.get((peers_of, peer)))]
        is_ours = way in ("ours", "run")
        ratio = f"{found['tokens_per_second'] / max(peers):.2f}" if found and peers and is_ours else ""
        speed, gib, ready = (f"{found[key]:,.0f}" if found else "" for key in ("tokens_per_second", "gib", "ready"))
        print(f"| {name} | {way} | {speed or 'failed'} | {ratio} | {job.target if is_ours else ''} | {gib} | {ready} |")


async def main(options):
    started, card = time.monotonic(), Card(options.logs)
    pairs = [(name, way) for name, job in JOBS.items() for way in ("ours", *["run"] * (name in SPECS), *job.peers)]
    if not find_spec("liger_kernel"):
        print("liger-kernel is not installed, so that peer is left out.")
        pairs = [pair for pair in pairs if pair[1] != "liger"]
    # Work is admitted in this order. One that needs the whole card would otherwise wait until the end.
    tests = sorted(gpu_tests(), key=lambda name: ("llama_7b" not in name, "ranks" not in name))
    works = {name: lambda name=name: run_test(card, name) for name in tests}
    works |= {pair: lambda pair=pair: run_contender(card, *pair) for pair in pairs}
    names = {key: key if isinstance(key, str) else " ".join(key) for key in works}
    tasks = {key: asyncio.create_task(work()) for key, work in works.items() if fnmatch(names[key], options.only)}
    card.unpausable = [task for key, task in tasks.items() if "ranks" in names[key]]
    _, late = await asyncio.wait(tasks.values(), timeout=options.seconds - (time.monotonic() - started))
    for task in late:
        task.cancel()
    await asyncio.gather(*late, return_exceptions=True)
    results = {key: None if task in late else task.result() for key, task in tasks.items()}
    print_table({key: found for key, found in results.items() if key in pairs})
    for key in (failed := [key for key, found in results.items() if not found]):
        print(f"{'Cut off' if tasks[key] in late else 'Failed'}: {names[key]}; see {card.log(names[key])}")
        with suppress(FileNotFoundError):
            print(card.log(names[key]).read_text(errors="replace")[-1000:])
    print(f"{len(results) - len(failed)} passed, {len(failed)} failed")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="*", help='a glob over tests\' ids and "JOB WAY"')
    parser.add_argument("--logs", type=Path, default=Path("runs/bench-gpu"))
    parser.add_argument("--seconds", type=float, default=460, help="after which whatever is left is cut off")
    chosen = parser.parse_args()
    chosen.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        # Each of the many processes would otherwise start a compile worker and a thread for every core.
        os.environ.update(
            HF_HUB_OFFLINE="1", FTRAIN_CACHE=cache, TORCHINDUCTOR_COMPILE_THREADS="2", OMP_NUM_THREADS="1"
        )
        # The packages that an install would rename.
        for folder in ("cli", "specs"):
            Path(cache, f"ftrain_{folder}").symlink_to(_ROOT / folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), cache, os.environ.get("PYTHONPATH")]))
        sys.exit(asyncio.run(main(chosen)))
