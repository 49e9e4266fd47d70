"""What torchrun and Slurm tell a rank through its environment."""

import os
import re
from contextlib import suppress

import psutil

from ftrain.core.errors import UserError


def is_rank() -> bool:
    """Returns whether a launcher has started this process as a rank."""
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def adopt_slurm() -> None:
    """Sets torchrun's environment variables if `srun` started several tasks. A single task starts its own ranks."""
    env = os.environ
    if is_rank() or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or _is_in_slurms_shell():
        return
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"])
    env["LOCAL_WORLD_SIZE"] = str(-(-int(env["WORLD_SIZE"]) // int(env.get("SLURM_STEP_NUM_NODES", 1))))
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = first_host(env.get("SLURM_STEP_NODELIST", ""))
    env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))


def _is_in_slurms_shell() -> bool:
    """Returns whether this command was typed into a shell such as that of `srun -n 8 --pty bash`.

    Only one task gets the terminal, so the command does not run in the others.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    return psutil.Process().terminal() is not None


def torchrun_agent() -> psutil.Process | None:
    """Returns the torchrun process that started this rank, perhaps through a script, or None if there is none."""
    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return next((each for each in psutil.Process().parents() if not _is_worker(each)), None)
    return None


def _is_worker(process: psutil.Process) -> bool:
    return "TORCHELASTIC_RUN_ID" in process.environ()


def first_host(nodes: str) -> str:
    """Returns the first host of a Slurm node list: "gpu03" for "gpu[03-05,09],login1"."""
    host = re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).split(",")[0]
    if not host:
        raise UserError("Slurm did not name the job's nodes. Set MASTER_ADDR to the first of them.")
    return host
