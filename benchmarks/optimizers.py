"""AdamW and Muon on the tiny model, tuned with equal effort on the built-in text, and then timed on another.

Tuning tries the same changes on each, in turn, and keeps those that lower the validation loss. Muon has 220 steps'
tokens, which take about half as long as AdamW's 600.
"""

import argparse
import time
from itertools import chain
from statistics import mean

import ftrain as ft
from ftrain.trainer.validation import validate

STEP_TOKENS = 16 * 128
STARTS = {
    "adamw": {"optimizer.lr": 3e-3, "train.tokens": 600 * STEP_TOKENS},
    "muon": {"optimizer.name": "muon", "optimizer.lr": 5e-3, "train.tokens": 220 * STEP_TOKENS},
}
# What tuning found for AdamW. Muon's is specs/tiny_muon.toml.
TUNED_ADAMW = (
    "specs/tiny.toml model.qk_norm=true model.zero_init=true train.tokens=1228800 train.batch=[[0,8],[300,16]] "
    "optimizer.lr=0.0018 optimizer.betas=[0.8,0.95] optimizer.schedule=wsd optimizer.warmup=0.01 "
    "optimizer.cooldown=0.5 optimizer.groups.embed.lr=0.018 optimizer.groups.*norm*.lr=0.0054"
)


def changes(now):
    """Yields each trial's keys. It reads `now`, which holds the best settings so far."""
    yield {"optimizer.schedule": "wsd", "optimizer.cooldown": 0.5}
    yield {"model.qk_norm": "true"}
    yield {"model.zero_init": "true"}
    yield {"model.embed_std": 0.3}
    yield {"optimizer.lr": now["optimizer.lr"] * 1.7}
    yield {"optimizer.lr": now["optimizer.lr"] * 0.6}
    yield {"optimizer.groups.embed.lr": now["optimizer.lr"] * 10}
    yield {"train.batch": f"[[0,8],[{now['train.tokens'] // STEP_TOKENS // 2},16]]"}
    yield {"optimizer.momentum": 0.8} if "optimizer.name" in now else {"optimizer.betas": "[0.8,0.95]"}
    yield {"optimizer.warmup": 0.01}
    yield {"optimizer.weight_decay": 0.0}
    yield {"optimizer.lr": now["optimizer.lr"] * 1.5}
    yield {"optimizer.betas": "[0.8,0.95]" if "optimizer.name" in now else "[0.8,0.99]"}
    yield {"optimizer.groups.embed.lr": now.get("optimizer.groups.embed.lr", now["optimizer.lr"]) * 3}
    yield {"optimizer.groups.head.lr": now["optimizer.lr"] * 0.4}
    yield {"optimizer.cooldown": 0.8}
    yield {"optimizer.momentum": 0.6} if "optimizer.name" in now else {"optimizer.betas": "[0.6,0.95]"}
    yield {"optimizer.groups.*norm*.lr": now["optimizer.lr"] * 3}
    yield {"optimizer.lr": now["optimizer.lr"] * 1.3}


def overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def run(spec, *keys):
    """The final validation loss, and the steps' seconds. Each size of batch is compiled beforehand."""
    recipe = ft.from_spec(spec, *keys, donate=True)
    for batch in {len(each["tokens"]): each for each in recipe.batches()}.values():
        recipe.step(recipe.init(), batch)
    state, started = recipe.init(), time.perf_counter()
    for batch in recipe.batches():
        state = recipe.step(state, batch)
    seconds = time.perf_counter() - started
    return validate(recipe.step, state, recipe.valid_batches())["loss"], seconds


def tune(name):
    now, best = STARTS[name] | {"optimizer.warmup": 0.05}, float("inf")
    for change in chain([{}], changes(now)):
        loss, seconds = run("specs/tiny.toml", *overrides(now | change))
        print(
            f"{name} {' '.join(overrides(change))}: {loss:.4f} in {seconds:.0f} s{', kept' * (loss < best)}", flush=True
        )
        if loss < best:
            best = loss
            now.update(change)
    print(*overrides(now))


def compare(text, contenders):
    data = f"data.train={text}", "data.valid=0.05"
    seeds = [[run(*each.split(), *data, f"seed={seed}") for each in contenders] for seed in range(3)]
    for name, runs in zip(contenders, zip(*seeds, strict=True), strict=True):
        print(f"| {name} | {', '.join(f'{loss:.3f}' for loss, _ in runs)} | {mean(s for _, s in runs):.1f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help='a file to compare on; or "adamw" or "muon", to tune that')
    parser.add_argument("contenders", nargs="*", help="each a spec, with any overrides")
    chosen, default = parser.parse_args(), ["specs/tiny.toml", TUNED_ADAMW, "specs/tiny_muon.toml"]
    tune(chosen.text) if chosen.text in STARTS else compare(chosen.text, chosen.contenders or default)
