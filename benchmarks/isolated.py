"""Measurements that need a fresh process, and its memory as the kernel counts it."""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist


def _rank(rank, ranks, store, environment, fn, args):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    if ranks > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    return fn(*args)


def isolated(fn, *args, ranks=1, environment=None):
    """What `fn` returns on each of `ranks` new processes."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        jobs = [
            pool.submit(_rank, rank, ranks, f"{scratch}/store", environment or {}, fn, args) for rank in range(ranks)
        ]
        return [job.result() for job in jobs]


def resident_growth(work):
    """How far the resident set, mapped files included, rises during `work`, in MiB."""

    def read(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before
