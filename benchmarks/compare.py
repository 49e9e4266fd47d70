"""ftrain beside its peers and the floor: same model, batch and cores, in alternating rounds."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.cells import SUITES
from ftrain.backends.cpu.host import onednn_is_faster_and_exact

PEERS = ("stock:eager", "stock:compiled", "titan:eager", "titan:compiled")

ALONE = "ours:one-rank"

# torchtitan has no GPT-2, and its pipelining lives in its trainer, which needs CUDA. On torch 2.13, the
# backward pass of a compiled transformers block fails under tensor parallelism.
CANNOT = {"pp": ("titan:eager", "titan:compiled"), "tp": ("stock:compiled",), "gpt2": ("titan:eager", "titan:compiled")}
# torch compiles a grouped product only in bf16.
CANNOT["experts"] = ("titan:compiled",)

# The allocator setting that ftrain makes for itself, so that it is not what the comparison measures.
SAME_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def same_cores(rank, threads):
    """Likewise, how ftrain's ranks share the cores."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if cores := sorted(os.sched_getaffinity(0))[rank * threads :][:threads]:
        os.sched_setaffinity(0, cores)


class Contender:
    def __init__(self, name, cell, python, scratch, with_host_settings):
        self.name, self.seconds, self.peak, self.products = name, [], 0, "ieee"
        module, _, variant = name.partition(":")
        cell = replace(cell, mesh={}) if name == ALONE else cell
        ranks = 1 if module == "floor" else cell.ranks
        self.log = Path(scratch, f"{name}.log")
        arguments = [module, variant, f"file://{scratch}/{name}", json.dumps(asdict(cell))]
        threads = max(1, len(os.sched_getaffinity(0)) // ranks)
        shared = {"WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
        environment = SAME_ALLOCATOR if with_host_settings else {}
        shared["LOCAL_WORLD_SIZE"] = str(ranks)
        with self.log.open("w") as log:
            self.ranks = [
                subprocess.Popen(
                    [python, "-m", "benchmarks.worker", *arguments],
                    env=os.environ | environment | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    preexec_fn=partial(same_cores, rank, threads) if with_host_settings and ranks > 1 else None,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    bufsize=1,
                )
                for rank in range(ranks)
            ]

    def start(self, steps):
        for rank in self.ranks:
            print(steps, self.products, file=rank.stdin)

    def finish(self):
        lines = [rank.stdout.readline() for rank in self.ranks]
        if not all(lines):
            sys.exit(f"{self.name} failed:\n{self.log.read_text()[-3000:]}")
        answers = [json.loads(line) for line in lines]
        self.peak = max(answer["peak"] for answer in answers)
        return answers[0]["seconds"]

    def time(self, steps):
        self.start(steps)
        return self.finish()

    def tune(self, choices):
        """Keeps the faster of the product settings. Its step is this contender's first to count."""
        timed = {}
        for self.products in choices:
            timed[self.products] = min(self.time(2 if len(choices) > 1 else 1))
        self.products = min(timed, key=timed.get)
        self.seconds = [timed[self.products]]

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.wait()


def measure(cell, names, options):
    """Each contender's median seconds a step, and its fullest rank's peak bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        contenders = []
        try:
            for name in names:
                is_peer = name in PEERS
                python = options.peers_python if is_peer else sys.executable
                contenders.append(Contender(name, cell, python, scratch, is_peer and not options.plain))
                contenders[-1].start(1)
            for each in contenders:
                each.finish()
            # Where ftrain switches to oneDNN, a peer does too, unless its attention suffers more than it gains.
            switches = not options.plain and onednn_is_faster_and_exact()
            for each in contenders:
                each.tune(["bf16", "ieee"] if switches and each.name in PEERS else ["ieee"])
            steps = [max(1, round(options.seconds / each.seconds[0])) for each in contenders]
            for _ in range(options.rounds - 1):
                for each, count in zip(contenders, steps, strict=True):
                    each.seconds += each.time(count)
        finally:
            for each in contenders:
                each.close()
    return {each.name: (median(each.seconds), each.peak) for each in contenders}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES, nargs="?", default="matrix")
    parser.add_argument("--cells", type=int, nargs="+", help="only these, counted from 0")
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--peers-python", default=sys.executable, help="the Python of the peers' environment")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each contender in each round")
    parser.add_argument(
        "--plain", action="store_true", help="leave the peers their default allocator, products and scheduling"
    )
    return parser.parse_args()


def measure_in_turns(cell, names, options):
    """Where all would not fit in memory, some take later turns, in pairs beside ftrain, and are scaled to the first."""
    later = [name for name in names[::-1] if cell.is_large and (name.endswith("eager") or name == ALONE)]
    found = measure(cell, [name for name in names if name not in later], options)
    for first in range(0, len(later), 2):
        turn = measure(cell, ["ours", *later[first : first + 2]], options)
        found = {name: (took * found["ours"][0] / turn["ours"][0], peak) for name, (took, peak) in turn.items()} | found
    return found


def main():
    options = parse()
    columns = ["ours", *options.peers, "floor"]
    ratio_names = ["to the peer", "peer's step / floor", "our step / floor", "to one rank", "GiB, ours / peer"]
    print(f"| width x layers, vocabulary; rows x tokens; layout | {' | '.join([*columns, *ratio_names])} |")
    print("|---" * (1 + len(columns) + len(ratio_names)) + "|")
    ratios = []
    for number, cell in enumerate(SUITES[options.suite]):
        if options.cells and number not in options.cells:
            continue
        unable = {
            name for each in (*cell.mesh, "experts" if cell.experts else cell.family) for name in CANNOT.get(each, ())
        }
        names = [name for name in columns if name not in unable] + [ALONE] * (cell.data_ranks > 1)
        found = measure_in_turns(cell, names, options)
        (ours, our_peak), floor = found["ours"], found["floor"][0]
        peer, peer_peak = min((found[name] for name in PEERS if name in found), default=found["ours"])
        ratios.append(peer / ours)
        entries = [
            *(f"{cell.rows * cell.length / found[name][0]:,.0f}" if name in found else "" for name in columns),
            *(f"{ratio:.2f}" for ratio in (peer / ours, peer / floor, ours / floor)),
            f"{found[ALONE][0] / ours:.2f}" if ALONE in found else "",
            f"{our_peak / 2**30:.2f} / {peer_peak / 2**30:.2f}",
        ]
        print(f"| {cell} | {' | '.join(entries)} |", flush=True)
    print(f"\nTokens/s. To the fastest peer: geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
