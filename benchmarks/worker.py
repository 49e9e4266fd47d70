"""One rank of one contender. Each line on standard input is a number of steps to time, and a product setting."""

import json
import os
import resource
import sys
import time
from importlib import import_module

import torch
import torch.distributed as dist

from benchmarks.cells import Cell


def main():
    contender, variant, meeting, described = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    cell, rank, ranks = Cell(**json.loads(described)), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", meeting, world_size=ranks, rank=rank)
    step = import_module(f"benchmarks.contenders.{contender}").build(cell, variant)
    random = torch.Generator().manual_seed(0)
    for line in sys.stdin:
        steps, torch.backends.mkldnn.matmul.fp32_precision = line.split()
        seconds = []
        for _ in range(int(steps)):
            rows = torch.randint(cell.vocab, (cell.rows, cell.length + 1), generator=random)
            started = time.perf_counter()
            loss = step(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()).detach().item()
            seconds.append(time.perf_counter() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": seconds, "loss": loss, "peak": peak}), file=answers)


if __name__ == "__main__":
    main()
