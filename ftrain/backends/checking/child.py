"""The child process in which checks run, so that a bad access or a hang cannot harm the run.

The child imports torch once, and forks a worker for each check before it has touched the device. Workers compile their
kernels side by side, and each has a context of its own, so a fault is laid to the one kernel that caused it.
"""

import json
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from ftrain.backends.base import Backend
from ftrain.backends.checking.comparing import compare
from ftrain.backends.checking.verdicts import Check, Status, Verdict

CHECK_SECONDS = 60
"""The time after which a worker is taken to hang. A check takes a few seconds, most of them to compile."""
_START_SECONDS = 120
# Each worker's context takes about half a GiB of the device's memory.
_MOST_WORKERS = 6
_ANSWER = b"verdict: "

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
# Triton's cache holds modules and JSON, which a shared disk may serve stale or half written.
_CACHE_ERRORS = (ImportError, json.JSONDecodeError)
_MACHINE_ERRORS = (torch.OutOfMemoryError, MemoryError, OSError, subprocess.SubprocessError, *_CACHE_ERRORS)
# CUDA's libraries report a lack of memory as ordinary errors.
_LACK_OF_MEMORY = re.compile(r"out of memory|can't allocate|ALLOC(ATION)?_FAILED|STATUS_NOT_INITIALIZED")


@dataclass(frozen=True)
class _Request:
    backend: Backend
    device_index: int | None
    checks: Sequence[Check]
    seconds: int


def longest_wait(checks: int) -> float:
    """Returns the most seconds that `run_in_child` takes for this many checks, each of which may be tried twice."""
    return _START_SECONDS + 2 * checks * CHECK_SECONDS


def run_in_child(backend: Backend, device_index: int | None, checks: Sequence[Check]) -> dict[Check, Verdict]:
    """Returns a verdict for each of `checks`, whatever becomes of the child."""
    # The workers need some of the memory that this process has cached.
    torch.cuda.empty_cache()
    try:
        request = pickle.dumps(_Request(backend, device_index, checks, CHECK_SECONDS))
        answers, complaints = _ask(request, longest_wait(len(checks)))
    except (OSError, AttributeError, pickle.PicklingError) as error:
        answers, complaints = b"", str(error).encode()
    last_complaint = complaints.decode(errors="replace").strip().rpartition("\n")[2]
    reason = f"the process that checks it gave no answer ({last_complaint or 'it was stopped'})"
    verdicts = dict.fromkeys(checks, Verdict(Status.UNCHECKED, reason))
    for line in answers.splitlines():
        # A launcher's or a library's banner may come first.
        if line.startswith(_ANSWER):
            check, verdict = pickle.loads(bytes.fromhex(line.removeprefix(_ANSWER).decode()))
            verdicts[check] = verdict
    return verdicts


def _ask(request: bytes, seconds: float) -> tuple[bytes, bytes]:
    """Runs the child, and returns what it wrote to its standard output and its standard error."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
        # Neither a thread pool nor CUDA survives a fork, and without this, asking for a GPU would start CUDA.
        "OMP_NUM_THREADS": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"]
    pipe = subprocess.PIPE
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True)
    try:
        return child.communicate(request, timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        return expired.stdout or b"", b"it timed out"
    finally:
        if child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def serve() -> None:
    """The child's program: reads a request from its parent, and writes each verdict as a line."""
    request: _Request = pickle.load(sys.stdin.buffer)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(_MOST_WORKERS, cores, len(request.checks))
    doubtful = []
    for check, verdict in _run_workers(request, request.checks, workers):
        _answer(check, verdict)
        if verdict.tolerance is None and verdict != _timed_out(request):
            doubtful.append(check)
    # A worker may have ended only because its neighbours took the memory, or the device admits one process at a time.
    if workers > 1:
        for check, verdict in _run_workers(request, doubtful, 1):
            _answer(check, verdict)
    # Tearing torch down would take another second.
    os._exit(0)


def _answer(check: Check, verdict: Verdict) -> None:
    os.write(sys.stdout.fileno(), b"\n" + _ANSWER + pickle.dumps((check, verdict)).hex().encode() + b"\n")


def _run_workers(request: _Request, checks: Sequence[Check], at_once: int) -> Iterator[tuple[Check, Verdict]]:
    context = multiprocessing.get_context("fork")
    waiting = list(checks)
    running: dict[Connection, tuple[Check, BaseProcess]] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            check = waiting.pop(0)
            receiver, sender = context.Pipe(duplex=False)
            worker: BaseProcess = context.Process(target=_work, args=(request, check, sender))
            worker.start()
            sender.close()
            running[receiver] = check, worker
        # A pipe is ready once its worker has answered or died.
        ready: list[Any] = wait(list(running))
        for receiver in ready:
            check, worker = running.pop(receiver)
            worker.join()
            try:
                verdict = receiver.recv()
            except EOFError:
                verdict = _verdict_of_exit(request, worker.exitcode or 0)
            yield check, verdict


def _work(request: _Request, check: Check, sender: Connection) -> None:
    # The alarm's default action ends the process, even one that waits inside the driver.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(request.seconds)
    # A compiler that outlives its worker must not keep the parent's pipes open.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    os.dup2(nowhere, sys.stderr.fileno())
    sender.send(_judge(request.backend, request.device_index, check))


def _judge(backend: Backend, device_index: int | None, check: Check) -> Verdict:
    try:
        device = backend.take_device(device_index)
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        return Verdict(Status.UNCHECKED, f"a second process cannot use the device ({_summary(error)})")
    kernels = {kernel.name: kernel for kernel in backend.kernels}
    try:
        with backend.computing():
            return Verdict.of(compare(kernels[check.kernel], check.variant, device))
    except Exception as error:
        may_pass = isinstance(error, _MACHINE_ERRORS) or _LACK_OF_MEMORY.search(str(error))
        return Verdict(Status.UNCHECKED if may_pass else Status.FAILED, f"it raised {_summary(error)}")


def _verdict_of_exit(request: _Request, exit_code: int) -> Verdict:
    if exit_code == -signal.SIGALRM:
        return _timed_out(request)
    if exit_code >= 0:
        return Verdict(Status.FAILED, f"it ended its process with status {exit_code}")
    if -exit_code in _FAULTS:
        return Verdict(Status.FAILED, f"it crashed ({signal.strsignal(-exit_code)})")
    # Something else has ended it, such as the system when it runs out of memory.
    return Verdict(Status.UNCHECKED, f"its process was stopped ({signal.strsignal(-exit_code)})")


def _timed_out(request: _Request) -> Verdict:
    """A hang cannot be told from a machine that is overloaded, so it is not held against the kernel for good."""
    return Verdict(Status.UNCHECKED, f"it did not finish within {request.seconds} s")


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"
