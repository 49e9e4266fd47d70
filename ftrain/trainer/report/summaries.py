"""What a run says of itself when it starts, and what it records when it ends."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch.distributed as dist

from ftrain.checkpoint.record import Best
from ftrain.core.state import State
from ftrain.files.run_names import BEST
from ftrain.plan.mesh import AXES
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.spec.notes import notes_on
from ftrain.trainer.best import BestSoFar


def introduction(job: Job) -> Iterator[str]:
    """Yields the lines that open a run's output: what is trained, where and for how long, and notes on the data."""
    tensors = job.plan.tensors.values()
    total = sum(each.param.numel for each in tensors)
    trained = sum(each.param.numel for each in tensors if each.trainable)
    amount = (
        f"{total:,} parameters" if trained == total else f"{trained:,} of {total:,} parameters ({trained / total:.2%})"
    )
    rows = " to ".join(f"{rows:,}" for _, rows in job.pace.ramp)
    yield (
        f"Training {amount} on {job.plan.device} ({job.plan.mesh}) in {job.plan.precision.name}: "
        f"{job.steps:,} steps of {rows} x {job.spec.data.seq_len:,} tokens."
    )
    yield from notes_on(job.data)


def final_facts(job: Job, step: Step, state: State, tokens: int, best: Best | None) -> dict[str, Any]:
    """Returns the entries of results.json that the metrics do not give. The mesh is read off the process groups."""
    formed = {axis: step.world.group(axis).size if job.plan.mesh[axis] > 1 else 1 for axis in AXES if axis != "pp"}
    formed["pp"] = (dist.get_world_size() if dist.is_initialized() else 1) // prod(formed.values())
    formed["ep"] = step.world.group("ep").size if job.plan.mesh.ep > 1 else 1
    return {
        "steps": state.step,
        "tokens": tokens,
        "skipped": int(state.metrics["skipped"]),
        "best_step": best and best["step"],
        "best_valid_loss": best and best["loss"],
        "mesh": formed,
        "device": job.plan.device,
        "precision": job.plan.precision.name,
        "compiled": bool(step.compiler),
    }


def ending(job: Job, step: int, best: BestSoFar) -> str:
    """Returns the last thing that a run says."""
    how = f"Done at step {step}." if step >= job.steps else f"Stopped at step {step}."
    if best.is_out_of_patience and step < job.last_step:
        how = f"Stopped early at step {step}, after {best.patience} validations without a new best."
    is_earlier = job.spec.checkpoint.best and best.step not in (None, step)
    better = f" The best checkpoint is that of step {best.step}, which is {job.spec.out}/{BEST}." * is_earlier
    return f"{how} The run is in {job.spec.out}.{better}"
