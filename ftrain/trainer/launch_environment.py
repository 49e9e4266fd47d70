"""What torchrun and Slurm tell a rank through its environment."""

import os
import re

from ftrain.core.errors import UserError


def is_rank() -> bool:
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def adopt_slurm() -> None:
    """Makes each of several tasks of `srun` look like a rank of torchrun. A single task starts its own."""
    env = os.environ
    if is_rank() or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"])
    env["LOCAL_WORLD_SIZE"] = str(-(-int(env["WORLD_SIZE"]) // int(env.get("SLURM_STEP_NUM_NODES", 1))))
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = first_host(env.get("SLURM_STEP_NODELIST", ""))
    env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))


def first_host(nodes: str) -> str:
    """The first of a list such as "gpu[03-05,09],login1"."""
    host = re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).split(",")[0]
    if not host:
        raise UserError("Slurm did not name the job's nodes. Set MASTER_ADDR to the first of them.")
    return host
