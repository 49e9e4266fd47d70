"""Kills a rank or the launcher at random moments, most of them in saves. Every run must end as a straight one does."""

import argparse
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.runs import assert_same_run, lines, ranks_of, start, write_spec

SETTINGS = "mesh.fsdp=2", "model.width=64", "checkpoint.every=1", "checkpoint.keep=1"


def is_saving(out):
    """Between a checkpoint's first file and its manifest, or in the pruning that follows."""
    with suppress(FileNotFoundError):
        folders = [path for path in (out / "checkpoints").iterdir() if not path.suffix]
        return len(folders) > 1 or any(not (folder / "manifest.json").exists() for folder in folders)
    return False


def kill_once(process, out, chance):
    """Whether the kill came in a save; None if the run ended first."""
    metrics = out / "metrics.jsonl"
    stale = metrics.stat().st_mtime_ns if metrics.exists() else None

    def wait_for(condition):
        while process.poll() is None and not condition():
            time.sleep(0.001)

    wait_for(lambda: metrics.exists() and metrics.stat().st_mtime_ns != stale)
    victim = chance.choice([psutil.Process(process.pid), chance.choice(ranks_of(process))])
    if chance.random() < 0.8:
        goal = len(lines(out)) + chance.randint(1, 3)
        wait_for(lambda: len(lines(out)) >= goal and is_saving(out))
        time.sleep(chance.uniform(0, 0.01))
    else:
        time.sleep(chance.uniform(0, 2.5))
    if process.poll() is not None:
        return None
    saving = is_saving(out)
    with suppress(psutil.NoSuchProcess):
        victim.kill()
    process.communicate()
    return saving


def drill(folder, kills, kills_a_run, seed=0):
    spec, chance, found = write_spec(folder), random.Random(seed), []

    def launch(out):
        return start("run", spec, f"out={out}", f"train.steps={6 * kills_a_run}", *SETTINGS)

    def finish(out):
        process = launch(out)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return out

    straight = finish(folder / "straight")
    while len(found) < kills:
        out = folder / f"run-{len(found)}"
        for _ in range(min(kills_a_run, kills - len(found))):
            if (saving := kill_once(launch(out), out, chance)) is None:
                break
            found.append(saving)
            if (out / "results.json").exists():
                break
        assert_same_run(finish(out), straight)
        print(f"{len(found)} kills, {sum(found)} of them in saves: each run so far equals the straight one", flush=True)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--kills-a-run", type=int, default=20)
    with tempfile.TemporaryDirectory() as scratch:
        drill(Path(scratch), **vars(parser.parse_args()))
