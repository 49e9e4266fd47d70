"""Puts runs through mishaps drawn at random. None may lose a good checkpoint, and each must end as a calm one does."""

import argparse
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path

import psutil

from ftrain.checkpoint.history import History
from ftrain.checkpoint.storage import locate
from tests.support import runs
from tests.support.runs import DIVERGING, assert_same_run, contents, lines, ranks_of, saved, start, two_agents

SETTINGS = "mesh.fsdp=2", "model.width=64", "checkpoint.every=1", "checkpoint.keep=1"


def is_saving(out):
    """Between a checkpoint's first file and its manifest, or in the pruning that follows."""
    with suppress(FileNotFoundError):
        folders = [path for path in (out / "checkpoints").iterdir() if not path.suffix]
        return len(folders) > 1 or any(not (folder / "manifest.json").exists() for folder in folders)
    return False


class Run:
    """Each mishap launches it, strikes, and returns once it has stopped."""

    def __init__(self, spec, out, budget, chance):
        self.spec, self.out, self.budget, self.chance, self.batch = spec, out, f"train.tokens={budget}", chance, 12
        self.finish("train.stop_at=1", spec=[spec, f"out={out}"])

    def arguments(self, *more, spec=None):
        own = *SETTINGS, self.budget, f"train.batch={self.batch}", "train.stop_at=9999"
        calm = "optimizer.lr=0.01", "checkpoint.resume=latest", "train.restarts=0"
        return "run", *(spec or [self.out / "spec.toml"]), *own, *calm, *more

    def finish(self, *more, status=0, spec=None):
        output = (process := start(*self.arguments(*more, spec=spec))).communicate()[0]
        assert process.returncode == status, output

    @property
    def newest(self):
        return History(locate(self.out)).committed()[-1]

    def advance(self, process):
        goal = self.newest + self.chance.randint(1, 2)
        runs.wait_until(lambda: self.newest >= goal, process)
        return process

    def kill(self):
        process = self.advance(start(*self.arguments()))
        victim = self.chance.choice([psutil.Process(process.pid), self.chance.choice(ranks_of(process))])
        if self.chance.random() < 0.8:
            runs.wait_until(lambda: is_saving(self.out), process)
        time.sleep(self.chance.uniform(0, 0.01))
        victim.kill()
        process.communicate()

    def copy(self):
        original, self.out = self.out, shutil.copytree(self.out, self.out.with_name(f"{self.out.name}c"))
        before = contents(original)
        self.kill()
        assert contents(original) == before

    def move(self):
        original, self.out = self.out, self.out.rename(self.out.with_name(f"{self.out.name}m"))
        self.kill()
        assert not original.exists()

    def change_batch(self):
        self.batch = self.chance.choice([each for each in (4, 6, 12, 16) if each != self.batch])
        self.kill()

    def diverge(self):
        good = self.newest
        self.finish(*DIVERGING, "train.restarts=3", "checkpoint.every=500", status=1)
        self.finish(f"checkpoint.resume={good}", f"train.stop_at={good + 1}")

    def close_stdout(self):
        process = start(*self.arguments("log.every=1"))
        process.stdout.close()
        self.advance(process).send_signal(signal.SIGINT)
        assert process.wait() == 0 and self.newest == len(lines(self.out))

    def die_under_two_agents(self):
        agents = two_agents("-m", "ftrain_cli", *self.arguments())
        ranks = ranks_of(self.advance(agents[0])) + ranks_of(agents[1])
        self.chance.choice(ranks).kill()
        psutil.wait_procs(ranks)
        ranks_of(self.advance(agents[0]))[0].send_signal(signal.SIGUSR1)
        for agent in agents:
            output = agent.communicate()[0]
            assert agent.returncode == 0, output

    def calm(self):
        """A run that changed its batch at the same steps, and met with nothing else."""
        tokens, stop = [0, *(line["tokens"] for line in lines(self.out))], 0
        for batch, steps in groupby((after - before) // 8 for before, after in pairwise(tokens)):
            stop += len([*steps])
            own = f"train.batch={batch}", f"train.stop_at={stop}"
            out = runs.run(self.spec, f"{self.out.name}-calm", *SETTINGS, self.budget, *own)
        return out


MISHAPS = Run.kill, Run.copy, Run.move, Run.change_batch, Run.diverge, Run.close_stdout, Run.die_under_two_agents


def drill(folder, draws, draws_a_run, seed=0):
    spec, chance, drawn, budget = runs.write_spec(folder), random.Random(seed), [], 1000 * draws_a_run
    while len(drawn) < draws:
        run = Run(spec, folder / f"run-{len(drawn)}", budget, chance)
        for mishap in chance.choices(MISHAPS, k=min(draws_a_run, draws - len(drawn))):
            good = run.newest
            mishap(run)
            assert run.newest > good and all(x.isfinite().all() for x in saved(run.out).values())
            drawn.append(mishap.__name__)
        run.finish()
        before, last = (line["tokens"] for line in lines(run.out)[-2:])
        assert before < budget <= last
        assert_same_run(run.out, run.calm())
        print(f"{len(drawn)} draws, and each run equals a calm one: {dict(Counter(drawn))}", flush=True)
    return drawn


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--draws-a-run", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        drill(Path(scratch), **vars(parser.parse_args()))
