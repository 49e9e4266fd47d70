"""The GPU tests, or the table of speeds, on one GPU with no network.

The most important work starts first, and each result is printed as it arrives. Without a GPU, the speeds'
contenders rehearse in miniature.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.gpu import checks, speeds
from benchmarks.gpu.sharing import SharedGpu

_ROOT = Path(__file__).parents[2]
_SUITES = {"tests": checks, "speeds": speeds}


async def run_suite(options):
    """Returns whether everything passed in time."""
    started = time.monotonic()
    suite = _SUITES[options.suite]
    gpu = SharedGpu(options.logs)
    names = [name for name in suite.names() if any(fnmatch(name, glob) for glob in options.only)]
    if not names:
        sys.exit(f"Nothing matches {' or '.join(options.only)}.")
    results = {}

    async def run_and_report(name):
        results[name] = await suite.run(gpu, name)
        print(f"{time.monotonic() - started:4.0f} s  {name}: {results[name] or 'FAILED'}", flush=True)
        if not results[name]:
            print(gpu.log(name).read_text(errors="replace")[-1000:], flush=True)

    tasks = [asyncio.create_task(run_and_report(name)) for name in names]
    done, late = await asyncio.wait(tasks, timeout=options.seconds - (time.monotonic() - started))
    for task in late:
        task.cancel()
    await asyncio.gather(*late, return_exceptions=True)
    await asyncio.gather(*done)

    suite.summarize(results)
    for name in names:
        if name not in results:
            print(f"Cut off: {name}")
    passed = sum(result is not None for result in results.values())
    print(f"{passed} passed, {len(results) - passed} failed, {len(late)} cut off. The logs are in {options.logs}.")
    return passed == len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=_SUITES)
    parser.add_argument("only", nargs="*", default=["*"], help='globs over tests\' ids, or over "JOB WAY"')
    parser.add_argument("--logs", type=Path, default=Path("runs/bench-gpu"))
    parser.add_argument("--seconds", type=float, default=460, help="after which whatever is left is cut off")
    parser.add_argument("--profile", action="store_true", help="write each contender's time by kernel to its log")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HF_HUB_OFFLINE="1", FTRAIN_CACHE=cache)
        # Each of the many processes would otherwise start a compile worker and a thread for every core.
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="2", OMP_NUM_THREADS="1")
        if options.profile:
            os.environ["BENCHMARK_PROFILE"] = "1"
        # An install would give these packages their names.
        for folder in ("cli", "specs"):
            Path(cache, f"ftrain_{folder}").symlink_to(_ROOT / folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), cache, os.environ.get("PYTHONPATH")]))
        sys.exit(0 if asyncio.run(run_suite(options)) else 1)


if __name__ == "__main__":
    main()
