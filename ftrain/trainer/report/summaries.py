"""What a run says of itself when it starts, and what it records when it ends."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch.distributed as dist

from ftrain.core.state import State
from ftrain.plan.mesh import AXES
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.spec.notes import notes_on


def introduction(job: Job) -> Iterator[str]:
    """Yields the lines that open a run's output: what is trained, where and for how long, and notes on the data."""
    tensors = job.plan.tensors.values()
    total = sum(each.param.numel for each in tensors)
    trained = sum(each.param.numel for each in tensors if each.trainable)
    amount = (
        f"{total:,} parameters" if trained == total else f"{trained:,} of {total:,} parameters ({trained / total:.2%})"
    )
    yield (
        f"Training {amount} on {job.plan.device} ({job.plan.mesh}) in {job.plan.precision.name}: "
        f"{job.steps:,} steps of {job.batch:,} x {job.spec.data.seq_len:,} tokens."
    )
    yield from notes_on(job.data)


def final_facts(job: Job, step: Step, state: State, tokens: int) -> dict[str, Any]:
    """Returns the entries of results.json that the metrics do not give. The mesh is read off the process groups."""
    formed = {axis: step.world.group(axis).size if job.plan.mesh[axis] > 1 else 1 for axis in AXES if axis != "pp"}
    formed["pp"] = (dist.get_world_size() if dist.is_initialized() else 1) // prod(formed.values())
    return {
        "steps": state.step,
        "tokens": tokens,
        "skipped": int(state.metrics["skipped"]),
        "mesh": formed,
        "device": job.plan.device,
        "precision": job.plan.precision.name,
        "compiled": bool(step.compiler),
    }
