"""A real step's collectives and peak of tensor memory, as torch's profiler saw them, beside inspect-sharding's."""

import json
import math
import tempfile
from collections import Counter
from itertools import accumulate
from pathlib import Path

import torch

import ftrain as ft
from ftrain.runtime.world import local
from ftrain.trainer.inspection import inspect
from ftrain.trainer.spec_file import load_spec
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
    "all_to_all": "all_to_all",
    "all_gather": "all_gather",
    "all_reduce": "all_reduce",
    "send": "send",
    "recv": "receive",
}
_BYTES = {"float": 4, "c10::BFloat16": 2, "long int": 8}


def measure(file, overrides):
    recipe = ft.from_spec(file, *overrides, donate=True)
    first, second, _ = recipe.batches()
    state = recipe.step(recipe.init(), first)
    held = sum(local(x).nbytes for x in ft.tree.leaves([state.params, state.opt]))
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        recipe.step(state, second)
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
    return issued, held + max(accumulate(_changes(events))), recipe.step.world.place


def _changes(events):
    """The profiler misses what gloo's threads free; such a block is known to be gone when its address returns."""
    return (event["args"]["Bytes"] for event in events if event["name"] == "[memory]")


def predicted_and_measured(folder, layout):
    """Each is the collectives of the first rank of every stage, and the fullest rank's bytes."""
    (file := folder / "accounts.toml").write_text(SPEC)
    found = inspect(load_spec(file, layout.split()))
    listed = [Counter() for _ in range(found["mesh"]["pp"])]
    for each in found["collectives"]:
        listed[each["pp"]][each["op"], each["bytes"]] += each["count"]
    ranks = on_ranks(math.prod(found["mesh"].values()), measure, file, layout.split())
    issued = [counts for counts, _, place in ranks if sum(place.values()) == place["pp"]]
    return (listed, found["memory_gib"] * 2**30), (issued, max(peak for _, peak, _ in ranks))
