"""What saving and resuming Llama 2 7B with AdamW cost one rank of many, on fsdp 512 with dp over the rest.

Every rank is a thread that runs the real protocol. One writes and reads its real share; the others describe theirs.
"""

import argparse
import pickle
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import torch

import ftrain as ft
from ftrain.checkpoint import saving
from ftrain.checkpoint.excerpts import Index
from ftrain.checkpoint.loading import stored_tensors
from ftrain.checkpoint.manifest import Entry, File, Manifest, Shard, read_manifest
from ftrain.checkpoint.snapshot import Part
from ftrain.checkpoint.storage import locate
from ftrain.core.box import Box
from ftrain.runtime import hosts

FSDP, WATCHED = 512, 1
PARAMS = ft.tree.flatten(ft.models.named("llama2-7b").build().params)
SHAPES = {f"{kind}.{path}": param.shape for kind in ("params", "opt.mu", "opt.nu") for path, param in PARAMS.items()}


@cache
def box_of(shape, shard):
    return Box.whole(shape).chunk(max(range(len(shape)), key=shape.__getitem__), FSDP, shard)


def boxes(rank):
    return {path: box for path, shape in SHAPES.items() if (box := box_of(shape, rank % FSDP)).numel}


def parts(rank, size):
    values = cache(lambda sizes: torch.ones(sizes, device="cpu" if rank == WATCHED else "meta"))
    own = list(boxes(rank).items())[rank // FSDP :: size // FSDP]
    return [Part(path, SHAPES[path], box, values(box.sizes)) for path, box in own]


class Network:
    """Queues in place of gloo's pairs and torch's store. It notes what the watched rank gets, and from whom."""

    def __init__(self):
        self.queues, self.lock, self.peers, self.received = defaultdict(SimpleQueue), threading.Lock(), set(), 0

    def queue(self, key):
        with self.lock:
            return self.queues[key]

    def put(self, key, value):
        self.queue(key).put(pickle.dumps(value))

    def take(self, key):
        content = self.queue(key).get()
        self.received += len(content) * key.endswith(f"answered/{WATCHED}")
        return pickle.loads(content)

    def group(self, rank, size):
        def send(tensors, peer, tag):
            self.queue((rank, peer)).put(tensors[0])
            return done

        def recv(tensors, peer, tag):
            tensors[0].copy_(self.queue((peer, rank)).get())
            if rank == WATCHED:
                self.peers.add(peer)
                self.received += tensors[0].nbytes
            return done

        done = SimpleNamespace(wait=lambda timeout: None)
        return SimpleNamespace(rank=lambda: rank, size=lambda: size, send=send, recv=recv, group_name="")


def described(path, own, write=saving._write_file):
    if not own[0].values.is_meta:
        return write(path, own)
    shards = [Shard(path.name, 0, each.box.offsets, each.box.sizes, 1 << 20, ["0" * 16]) for each in own]
    return {path.name: File(0, 0, "")}, [(p.path, Entry(p.shape, "F32", [s])) for p, s in zip(own, shards, strict=True)]


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def measure(size, scratch):
    def save(ranks, folder, rank):
        saving.Saver(ranks)._write(folder, parts(rank, size), Manifest(1, 0, {}, {}, {}), *[lambda: None] * 3)

    def resume(ranks, folder, rank):
        ranks.on_first(lambda: index() and None)
        ranks.ask_first(boxes(rank), lambda wanted: index().excerpt(wanted))

    def load():
        stored = stored_tensors(scratch / "alone", pickle.loads(excerpt))
        for part in parts(WATCHED, size):
            stored[part.path].read(part.box, torch.empty(part.box.sizes))

    index, found = cache(lambda: Index(read_manifest(scratch / "all"))), Counter()
    for work in (save, resume):
        network = Network()
        with (
            mock.patch.multiple(hosts, _put=network.put, _take=network.take),
            mock.patch.object(saving, "_write_file", described),
            ThreadPoolExecutor(size) as pool,
        ):
            every = [hosts.Hosts(network.group(rank, size)) for rank in range(size)]
            list(pool.map(work, every, [scratch / "all"] * size, range(size)))
        found["Peers"] = max(found["Peers"], len(network.peers))
        found[f"Bytes received in a {work.__name__}"] = network.received
    # Threads take turns, so seconds are taken alone.
    found["Seconds to write"] = seconds(save, hosts.Hosts(), scratch / "alone", WATCHED)
    excerpt = pickle.dumps(Index(read_manifest(scratch / "alone")).excerpt(boxes(WATCHED)))
    found["Seconds to read as much"] = seconds(load)
    found["Rank 0: MB of manifest"] = (scratch / "all/manifest.json").stat().st_size / 1e6
    found["Rank 0: seconds to read it"] = seconds(lambda: Index(read_manifest(scratch / "all")))
    answer = seconds(lambda: [pickle.dumps(index().excerpt(pickle.loads(pickle.dumps(boxes(n))))) for n in range(32)])
    found["Rank 0: seconds to answer all"] = answer * size / 32
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[512, 4096])
    for count in parser.parse_args().ranks:
        with tempfile.TemporaryDirectory() as folder:
            print(count, {name: round(x, 2) for name, x in measure(count, locate(folder)).items()}, flush=True)
