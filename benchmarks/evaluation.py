"""The loss of a batch with no gradient, beside transformers with our host settings, and the forward products alone."""

import argparse
from dataclasses import replace
from functools import partial

import torch

from benchmarks.cells import Cell
from benchmarks.contenders import floor, ours, stock
from benchmarks.turns import median_seconds
from ftrain.backends.cpu.host import fastest_products

CELLS = [Cell(128, 4, 259, 16, 128), Cell(768, 12, 50257, 4, 256, family="gpt2", tie=True)]


def contenders(cell):
    tokens, targets = torch.randint(cell.vocab, (2, cell.rows, cell.length))
    found = {}
    for variant in ("eager", "compiled"):
        init, step = ours.compiled(cell, compile=variant == "compiled")
        found[f"ftrain, {variant}"] = partial(step.evaluate, init(), {"tokens": tokens, "targets": targets})
        whole, _, loss = stock.model_and_loss(cell, variant)
        theirs = torch.no_grad()(fastest_products()(stock.Trained(whole, loss).eval()))
        found[f"transformers, {variant}"] = partial(theirs, tokens, targets)
    return found | {"floor": partial(floor.build(replace(cell, products=1), ""), tokens, targets)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for cell in CELLS:
        seconds = median_seconds(contenders(cell), options.rounds)
        speeds = " | ".join(f"{name} {cell.rows * cell.length / each:,.0f}" for name, each in seconds.items())
        print(f"| {cell} | {speeds} |", flush=True)
