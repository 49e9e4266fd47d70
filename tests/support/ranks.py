"""Pools of ranks that live for the whole test session, so that torch is imported once."""

import atexit
import gc
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from signal import SIGCONT, SIGSTOP

import psutil
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["ftrain.trainer.loop", "torch._dynamo", "tests.support.parity"])


def _serve(rank, size, store, jobs, set_up):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)
    dist.init_process_group(set_up(), f"file://{store}", timedelta(seconds=300), size, rank)
    while job := jobs.recv():
        fn, args, kwargs = job
        try:
            jobs.send((True, fn(*args, **kwargs)))
        except BaseException:
            jobs.send((False, traceback.format_exc()))


class _Pool:
    def __init__(self, size, set_up):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, size, f"{self.folder.name}/store", theirs, set_up))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def close(self):
        for process in self.processes:
            process.kill()


_pools, _MOST_THREADS = {}, 120


def on_ranks(size, fn, *args, **kwargs):
    """What `fn` returns on each of `size` ranks. `fn` must be importable, from tests/support."""
    if size == 1:
        return [fn(*args, **kwargs)]
    return in_pool(size, _on_cpus, fn, *args, **kwargs)


def in_new_process(fn, *args):
    """The exit status of a process that calls `fn`, or None if it hangs."""
    process = _context.Process(target=fn, args=args)
    process.start()
    process.join(300)
    status = process.exitcode
    process.kill()
    return status


def _on_cpus():
    return "gloo"


def in_pool(size, set_up, fn, *args, **kwargs):
    """Like `on_ranks`, in processes that begin with `set_up`, which returns the backend for their process group."""
    pool = _pools.pop((size, set_up), None)
    # Stopped processes can get a hang-up when their shell ends.
    if not pool or not all(process.is_alive() for process in pool.processes):
        pool = _Pool(size, set_up)
    pool.signal(SIGCONT)
    for pipe in pool.pipes:
        pipe.send((fn, args, kwargs))
    results = {}
    try:
        while len(results) < size:
            ready = wait([pipe for pipe in pool.pipes if pipe not in results], timeout=900)
            assert ready, "The ranks hang."
            for pipe in ready:
                succeeded, results[pipe] = pipe.recv()
                assert succeeded, f"Rank {pool.pipes.index(pipe)} failed:\n{results[pipe]}"
    except BaseException:
        pool.close()
        raise
    # Each process group ever formed keeps a thread, which wakes a hundred times a second unless stopped.
    if psutil.Process(pool.processes[0].pid).num_threads() > _MOST_THREADS:
        pool.close()
    else:
        pool.signal(SIGSTOP)
        _pools[size, set_up] = pool
    return [results[pipe] for pipe in pool.pipes]
