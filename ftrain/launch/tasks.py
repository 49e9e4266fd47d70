"""Runs a task in this process, on ranks of our own, or as one of those that torchrun or Slurm has started."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import psutil

from ftrain.core.errors import is_incurable
from ftrain.launch.environment import adopt_slurm, is_rank, torchrun_agent
from ftrain.launch.own_ranks import run_own_ranks, start_forkserver
from ftrain.launch.signals import StopRequest
from ftrain.spec.schema import Spec

if TYPE_CHECKING:
    from ftrain.spec.job import Job

_CHECK_RESUMABLE = "ftrain.trainer.resume:check_resumable"
# torch is imported inside the functions: it starts threads, which must come after StopRequest.


@dataclass(frozen=True)
class Task:
    """The work that each rank does.

    `work` names a "module:function" that takes the job, a StopRequest and `options`.
    """

    work: str = "ftrain.trainer.loop:train"
    options: Mapping[str, Any] = field(default_factory=dict)
    training: bool = True

    def __call__(self, job: "Job", stop: StopRequest) -> None:
        resolve_name(self.work)(job, stop, **self.options)


def run(make_spec: Callable[[], tuple[Spec, Task]]) -> None:
    """Runs a task on the spec's mesh, and starts the ranks unless a launcher already has.

    `make_spec` is a function because it may import torch, which must come after the StopRequest is made.
    """
    adopt_slurm()
    stop = StopRequest()
    stop.then = lambda: None if is_rank() else os._exit(128 + signal.SIGINT)
    spec, task = make_spec()
    if task == Task() and not is_rank():
        # Training that is stopped before it starts exits with 0. Other tasks do not, as they have not succeeded.
        stop.then = lambda: os._exit(0)
    if is_rank():
        _run_under_launcher(spec, task, stop)
        return
    if not isinstance(spec.mesh, str) and max(spec.mesh.model_dump().values()) > 1:
        start_forkserver()
    from ftrain.spec.resolving import resolve

    job = resolve(spec, task.training)
    if task != Task() or not resolve_name(_CHECK_RESUMABLE)(job):
        _ = job.architecture.weights
    stop.then = lambda: None
    if job.plan.mesh.size == 1:
        task(job, stop)
    else:
        run_own_ranks(partial(_run_rank, job.spec, task), job.plan.mesh.size, spec.train.restarts, stop)


def _run_under_launcher(spec: Spec, task: Task, stop: StopRequest) -> None:
    if agent := torchrun_agent():
        threading.Thread(target=_stop_after, args=(agent, stop), daemon=True).start()
    try:
        _run_rank(spec, task, stop, "env://")
    except Exception as error:
        # A launcher stops all ranks when one ends. Local rank 0 waits least, so only it prints a shared error.
        if not stop and stop.event.wait(0.5 if os.environ.get("LOCAL_RANK", os.environ["RANK"]) == "0" else 5):
            os._exit(1)
        if agent and is_incurable(error) and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
            # A restart cannot help, but torchrun restarts after any failure. End it once the error has been shown.
            atexit.register(_terminate, agent)
        raise


def _stop_after(agent: psutil.Process, stop: StopRequest) -> None:
    """Requests a stop once torchrun has gone.

    A signal it does not handle, such as SIGUSR1, ends it but not its ranks.
    """
    with suppress(psutil.NoSuchProcess):
        while agent.is_running() and agent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    stop.request()


def _terminate(agent: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        agent.terminate()


def _run_rank(spec: Spec, task: Task, stop: StopRequest, meeting: str) -> None:
    from ftrain.runtime.world import leave, start_process_group
    from ftrain.spec.resolving import resolve

    job = resolve(spec, task.training)
    if job.plan.mesh.size > 1:
        start_process_group(meeting, job.plan.backend, spec.train.timeout)
    task(job, stop)
    leave()
