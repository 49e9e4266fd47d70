"""What `log.norms` adds to a step, with the two runs taking turns."""

from functools import partial

import ftrain as ft
from benchmarks.turns import median_seconds

MODELS = {
    "specs/tiny.toml": "",
    "512 x 4; 4 x 256": "model.width=512 model.heads=8 train.batch=4 data.seq_len=256",
}


def stepper(*keys):
    recipe = ft.from_spec("specs/tiny.toml", *keys, donate=True)
    return partial(advance, recipe.step, [recipe.init()], next(recipe.batches()))


def advance(step, held, batch):
    held[0] = step(held[0], batch)


if __name__ == "__main__":
    for name, keys in MODELS.items():
        runs = {norms: stepper(*keys.split(), f"log.norms={norms}") for norms in ("false", "true")}
        plain, with_norms = median_seconds(runs, rounds=100).values()
        print(f"| {name} | {plain * 1e3:.1f} ms | {with_norms / plain - 1:+.1%} |", flush=True)
