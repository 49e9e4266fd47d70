"""A real step's collectives and peak of tensor memory, beside inspect-sharding's."""

import ctypes
import json
import math
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import ftrain as ft
from ftrain.commands.inspect import inspect
from ftrain.core.placements import local
from ftrain.spec.loading import load_spec
from tests.support.ranks import on_ranks

SPEC = """
model = {name = "llama", layers = 4, width = 128, heads = 4, kv_heads = 2, vocab = 2001}
data = {train = "random", seq_len = 160}
train = {steps = 3, batch = 8, compile = false, device = "cpu"}
"""
LAYOUTS = [
    "mesh.fsdp=1",
    "mesh.dp=2 sharding.zero1=true train.microbatch=1",
    "mesh.fsdp=2 sharding.reshard=true train.batch=20 train.microbatch=1 model.width=256",
    "mesh.tp=2 model.qk_norm=true",
    "mesh.cp=2 train.remat=full",
    "mesh.pp=2 model.tie=true pipeline.schedule=gpipe train.batch=12 train.microbatch=1",
    "mesh.tp=4 sharding.sequence_parallel=false train.remat=selective lora.rank=4",
    "mesh.dp=2 mesh.fsdp=2 optimizer.name=muon",
    "mesh.fsdp=2 mesh.pp=2 pipeline.schedule=interleaved pipeline.chunks=2 train.precision=bf16",
    "mesh.fsdp=2 mesh.tp=2 mesh.pp=2",
]
_OPS = {
    "all_gather": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
    "send": "send",
    "recv": "receive",
}
_BYTES = {"float": 4, "c10::BFloat16": 2, "long int": 8}


def measure(file, overrides, steps):
    recipe = ft.from_spec(file, *overrides, donate=True)
    first, second, _ = recipe.batches()
    state = recipe.step(recipe.init(), first)
    held = sum(local(x).nbytes for x in ft.tree.leaves([state.params, state.opt]))
    with torch.profiler.profile(record_shapes=True) as profile:
        states = [recipe.step(state, second)]
    with tempfile.TemporaryDirectory() as scratch:
        profile.export_chrome_trace(f"{scratch}/trace.json")
        events = sorted(
            json.loads(Path(scratch, "trace.json").read_text())["traceEvents"], key=lambda e: float(e.get("ts", 0))
        )
    issued = Counter()
    for event in events:
        if event["name"].startswith("gloo:"):
            size = math.prod(event["args"]["Input Dims"][0]) * _BYTES[event["args"]["Input type"][0]]
            issued[_OPS[event["name"].removeprefix("gloo:")], size] += 1
    growth = heap_growth(lambda: [states.append(recipe.step(states.pop(), second)) for _ in range(steps)])
    return issued, held + growth, recipe.step.world.place


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("_0", "_1", "_2", "_3", "mapped", "_5", "_6", "used", "_8", "_9")]


def heap_growth(work):
    """How far glibc's bytes in use rise during `work`. torch's profiler would miss what gloo's threads free."""
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _Heap
    samples = [mallinfo()]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            samples.append(mallinfo())
            time.sleep(1e-4)
    running.result()
    used = [each.used + each.mapped for each in samples]
    return max(used) - used[0]


def predicted_and_measured(folder, layout, steps=0):
    """Each is the collectives of the first rank of every stage, and the fullest rank's bytes over `steps` steps."""
    (file := folder / "accounts.toml").write_text(SPEC)
    found = inspect(load_spec(file, layout.split()))
    listed = [Counter() for _ in range(found["mesh"]["pp"])]
    for each in found["collectives"]:
        for op in ("send", "receive") if each["op"] == "swap" else (each["op"],):
            listed[each["pp"]][op, each["bytes"]] += each["count"]
    ranks = on_ranks(ft.Mesh(**found["mesh"]).size, measure, file, layout.split(), steps)
    issued = [counts for counts, _, place in ranks if sum(place.values()) == place["pp"]]
    return (listed, found["memory_gib"] * 2**30), (issued, max(peak for _, peak, _ in ranks))
