"""Every layout that `plan` lists for two CPU ranks, timed in turns: how far its first choice is from the fastest."""

import argparse
from functools import partial

from benchmarks.isolated import isolated
from benchmarks.turns import median_seconds
from ftrain.commands.plan import rank_layouts
from ftrain.spec.loading import spec_from
from ftrain.spec.resolving import resolve

MODELS = [
    "model.name=llama model.width=128 model.layers=4 data.seq_len=128 train.batch=16",
    "model.name=llama model.width=256 model.layers=4 model.vocab=32000 data.seq_len=256 train.batch=4",
    "model.name=gpt2 model.width=512 model.heads=8 model.layers=4 model.vocab=2000 data.seq_len=64 train.batch=4",
]


def spec_for(overrides):
    return spec_from({"out": "unused", "model": {}, "data": {"train": "random"}, "train": {"steps": 999}}, overrides)


def time_in_turns(layouts, rounds):
    jobs = [resolve(spec_for(overrides)) for overrides in layouts]
    steps = [job.make_step() for job in jobs]
    states = [step.init() for step in steps]

    def advance(number, batch):
        states[number] = steps[number](states[number], batch)

    contenders = {number: partial(advance, number, job.train_batch(0)) for number, job in enumerate(jobs)}
    return list(median_seconds(contenders, rounds).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    for model in MODELS:
        entries = rank_layouts(spec_for(model.split()), 2)
        measured = isolated(time_in_turns, [model.split() + each["overrides"] for each in entries], rounds, ranks=2)[0]
        print(f"{model}: the first choice takes {measured[0] / min(measured):.2f} of the fastest's time")
        for entry, seconds in zip(entries, measured, strict=True):
            print(
                f"  {' '.join(entry['overrides'])}: predicted {entry['step_seconds']:.3f} s, measured {seconds:.3f} s",
                flush=True,
            )
