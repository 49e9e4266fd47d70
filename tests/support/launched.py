"""Under torchrun, with a device and layouts such as "fsdp=2,tp=2,compile": each, replayed, against one process."""

import faulthandler
import os
import sys
from dataclasses import replace

import torch

import ftrain as ft
from tests.support.parity import assert_close_updates, train
from tests.support.pretend import driver
from tests.support.replaying import Changing, counting_replays

# NCCL takes several ranks on one card only if it believes them to be on different hosts.
os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"

device, *layouts = sys.argv[1:]
if device == "pretend":
    driver.install()
for layout in layouts:
    faulthandler.dump_traceback_later(180, exit=True)
    words = dict(word.partition("=")[::2] for word in layout.split(","))
    options = {
        "device": device,
        "sharding": ft.Sharding(zero1="zero1" in words),
        "compile": "compile" in words,
    }
    mesh = {axis: int(size) for axis, size in words.items() if size}
    case = Changing(settings={"width": 64, "vocab": 1001, "tie": True}, mesh=mesh, rows=8, length=64, steps=7)
    if "experts" in words:
        # Each token takes every expert, since rounding may change a choice.
        case = replace(case, settings=case.settings | {"experts": 4, "experts_per_token": 4}, mesh=mesh | {"ep": 2})
    if "zero-bubble" in words:
        case = replace(case, settings=case.settings | {"layers": 3, "tie": False, "vocab": 9999})
        options["pipeline"] = ft.Pipeline("zero-bubble")
    case = replace(case, options=options | {"precision": "fp16", "cuda_graphs": True, "donate": True, "microbatch": 2})
    with counting_replays(torch.cuda.CUDAGraph) as replay:
        assert_close_updates(case, results=[train(case)], is_whole=False)
    assert replay.called != ("experts" in words)
    print(f"{layout} agrees", flush=True)
