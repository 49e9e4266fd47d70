"""The validation loss of a table of byte pairs on a spec's data: what any model should beat."""

import sys
from pathlib import Path

import torch

from ftrain.spec.loading import load_spec
from ftrain.spec.resolving import resolve


def pairs(rows):
    (batch,) = rows.once(rows.count)
    before, after = batch["tokens"].flatten(), batch["targets"].flatten()
    return torch.bincount((before * 259 + after)[after >= 0], minlength=259 * 259).view(259, 259).double()


if __name__ == "__main__":
    job = resolve(load_spec(Path(sys.argv[1]), sys.argv[2:]))
    seen, asked = pairs(job.data.train) + 0.01, pairs(job.data.valid)
    print(f"{-(asked * (seen / seen.sum(1, keepdim=True)).log()).sum() / asked.sum():.4f}")
