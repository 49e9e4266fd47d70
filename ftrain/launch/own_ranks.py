"""Starts ranks on this machine through torch's elastic agent. torch is imported late, as `tasks.py` explains."""

import logging
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing import connection, forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path

from ftrain.core.errors import RunError, UserError, is_incurable
from ftrain.core.redaction import redacted
from ftrain.launch.environment import restart_count
from ftrain.launch.signals import STOP_SIGNALS, StopRequest

Work = Callable[[StopRequest, str], None]
"""The function that each rank runs, given its stop request and the URL of the rendezvous."""

_ERRORS: dict[str, type[Exception]] = {"input": UserError, "failure": RunError}
_INCURABLE = "incurable"
_LOST_A_PEER = re.compile("Connection (closed|reset)|Broken pipe")


def start_forkserver() -> None:
    """Starts the process that ranks fork from, so that it imports torch while this one checks the job."""
    os.environ.update(GLOO_SOCKET_IFNAME=_loopback(), NCCL_SOCKET_IFNAME=_loopback())
    multiprocessing.set_forkserver_preload(["ftrain.trainer.loop", "torch._dynamo"])
    # Starting the resource tracker unblocks the signals, and the server must inherit them blocked.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    forkserver.ensure_running()


def _loopback() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def run_own_ranks(work: Work, ranks: int, restarts: int, stop: StopRequest) -> None:
    """Runs `work` on `ranks` new processes, with up to `restarts` restarts, and raises the first cause of a failure."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    start_forkserver()
    # The ranks meet through files, so that nothing listens beyond the loopback.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="ftrain-") as scratch:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="ftrain",
            rdzv_backend="c10d",
            rdzv_endpoint=f"{scratch}/agent",
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=restarts,
            start_method="forkserver",
            logs_specs=DefaultLogsSpecs(f"{scratch}/logs"),
        )
        failures: list[BaseException] = []

        def agent() -> None:
            try:
                elastic_launch(config, _run_own_rank)(work, scratch)
            except BaseException as error:
                failures.append(error)

        # Off the main thread the agent leaves signals alone, and so does not kill ranks that are saving.
        thread = threading.Thread(target=agent)
        thread.start()
        started = _pass_on_stop(stop, thread, Path(scratch))
        if Path(scratch, _INCURABLE).exists() or (failures and isinstance(failures[0], ChildFailedError)):
            raise _first_failure(Path(scratch), {rank.pid: rank.exitcode for rank in started})
        if failures:
            raise failures[0]


def _pass_on_stop(stop: StopRequest, agent: threading.Thread, scratch: Path) -> set[BaseProcess]:
    """Forwards a stop request to the ranks until the agent ends, and returns every rank that the agent started."""
    started: set[BaseProcess] = set()
    known: set[str] = set()
    while agent.is_alive():
        # Listing children reaps them, and if the agent does so at the same time, one of the two reads a false failure.
        # So they are listed only when new ranks have started.
        if (pids := {file.read_text() for file in scratch.glob("pid.*")}) != known:
            started, known = started | set(multiprocessing.active_children()), pids
        for rank in started if stop else ():
            with suppress(ProcessLookupError):
                if not connection.wait([rank.sentinel], 0):
                    os.kill(rank.pid or 0, signal.SIGUSR1)
        agent.join(0.1)
    return started


def _first_failure(scratch: Path, exit_codes: Mapping[int | None, int | None]) -> Exception:
    """Returns the error that caused the failure. Once one rank has gone, the others fail too, which is only noise."""
    errors = [_ERRORS[report.suffix[1:]](report.read_text()) for report in sorted(scratch.glob("error.*"))]
    killed = [
        RunError(
            f"Rank {file.suffix[1:]} was killed by {signal.Signals(-code).name}."
            + " That is often the system, out of memory: lower train.microbatch." * (code == -signal.SIGKILL)
        )
        for file in sorted(scratch.glob("pid.*"))
        if (code := exit_codes.get(int(file.read_text()))) and code < 0
    ]
    causes = [error for error in errors if not _LOST_A_PEER.search(str(error))]
    return next(iter([*causes, *killed, *errors]), RunError("A rank ended early, with no message."))


def _run_own_rank(work: Work, scratch: str) -> None:
    if Path(scratch, _INCURABLE).exists():
        # A restart cannot help, but the agent restarts after any failure. Exiting cleanly makes it stop.
        return
    stop = StopRequest()
    threading.Thread(target=_follow_launcher, daemon=True).start()
    import torch

    from ftrain.runtime import watchdog

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    Path(scratch, f"pid.{rank}").write_text(str(os.getpid()))
    if rank == 0:
        for report in Path(scratch).glob("error.*"):
            report.unlink()
    report_error = partial(_report_error, scratch, rank)
    watchdog.report_stall = report_error
    try:
        work(stop, f"file://{scratch}/ranks-{restart_count()}?rank={rank}&world_size={ranks}")
    except Exception as error:
        report_error(error)
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
        os._exit(1)


def _report_error(scratch: str, rank: int, error: Exception) -> None:
    """Leaves a rank's error where the launcher looks for it."""
    kind = "input" if isinstance(error, UserError) else "failure"
    known = isinstance(error, UserError | RunError)
    text = str(error) if known else f"Rank {rank} failed:\n{traceback.format_exc()}"
    Path(scratch, f"error.{time.time_ns()}.{rank}.{kind}").write_text(redacted(text))
    if is_incurable(error):
        Path(scratch, _INCURABLE).touch()


def _follow_launcher() -> None:
    """Exits this rank when its launcher ends, or it would keep the run's folder locked against the next run."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
