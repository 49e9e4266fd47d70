"""specs/tiny_muon.toml beside specs/tiny.toml: each rate tuned over as many trials, then timed over three seeds."""

import argparse
import time
from functools import cache
from statistics import mean

import ftrain as ft
from ftrain.trainer.validation import validate

RATES = {"tiny": (1.5e-3, 3e-3, 6e-3), "tiny_muon": (5e-3, 1e-2, 2e-2)}


@cache
def run(text, name, rate, seed):
    """The final validation loss, and the steps' seconds with the first, which compiles, counted as a warm one."""
    recipe = ft.from_spec(
        f"specs/{name}.toml",
        f"data.train={text}",
        "data.valid=0.05",
        f"optimizer.lr={rate}",
        f"seed={seed}",
        donate=True,
    )
    batches = recipe.batches()
    state, started = recipe.step(recipe.init(), next(batches)), time.perf_counter()
    for batch in batches:
        state = recipe.step(state, batch)
    seconds = (time.perf_counter() - started) * state.step / (state.step - 1)
    loss = validate(recipe.step, state, recipe.valid_batches())["loss"]
    print(f"{name}, rate {rate}, seed {seed}: loss {loss:.4f} in {seconds:.1f} s", flush=True)
    return loss, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    text = parser.parse_args().text
    for rates in zip(*RATES.values(), strict=True):
        for name, rate in zip(RATES, rates, strict=True):
            run(text, name, rate, 0)
    best = {name: min(rates, key=lambda rate, name=name: run(text, name, rate, 0)) for name, rates in RATES.items()}
    seeds = [[run(text, name, rate, seed) for name, rate in best.items()] for seed in range(3)]
    for name, runs in zip(best, zip(*seeds, strict=True), strict=True):
        print(
            f"| {name} | {best[name]} | {', '.join(f'{loss:.3f}' for loss, _ in runs)} | "
            f"{mean(s for _, s in runs):.1f} s |"
        )
