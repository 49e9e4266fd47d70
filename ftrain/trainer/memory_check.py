"""Predicts a run's memory from its traced step before it allocates anything, and if it is too much, says what fits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ftrain.backends.hardware import Hardware, has_bf16
from ftrain.compiler.joint import Value
from ftrain.compiler.pieces import term_shapes
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.costs.estimate import Estimate, Estimator
from ftrain.costs.optimizer import scratch_per_element
from ftrain.plan.mesh import Mesh
from ftrain.runtime.step import Step
from ftrain.spec.architecture import Architecture
from ftrain.spec.job import Job
from ftrain.spec.schema import LoraSpec, Spec


def check_fit(job: Job, step: Step) -> Estimate:
    """Returns the estimated costs of a step, and raises if train.check_memory is set and the run cannot fit.

    It traces the training step, which would be traced anyway.
    """
    plan, context = job.plan, step.passes.context
    shape = job.batch, job.spec.data.seq_len
    batch = tree.map(lambda x: Value(shape, shape, x.dtype), job.data.train.batch(range(0), 0, False))
    estimator = Estimator(batch, context.compiled, context)
    pieces = step.passes.trace(batch, train=True)
    update = step.update_program(term_shapes(plan.model, pieces))
    estimator.update_scratch = scratch_per_element(plan, update, context.compiled)
    found = estimator(plan, job.optimizer, pieces=pieces)
    hardware = plan.backend.hardware(int(os.environ.get("LOCAL_WORLD_SIZE", plan.mesh.size)))

    def check() -> None:
        if job.spec.train.check_memory and _needed(job, found) > _limit(hardware):
            raise UserError(_refusal(job, found, hardware, estimator))

    job.from_rank_zero(check)
    return found


def _needed(job: Job, found: Estimate) -> float:
    """Returns the memory that a rank needs, in GiB.

    On a CPU it is the mean over the ranks, which share the machine's memory, with a background save's copy added.
    """
    if not job.plan.backend.is_host:
        return found.memory_gib
    every, mesh = job.spec.checkpoint.every, found.plan.mesh
    periods = [every, *[job.spec.eval.every] * bool(job.spec.checkpoint.best and job.data.valid)]
    saves = any(each == "epoch" or 0 < int(each) < job.last_step for each in periods)
    tensors = found.plan.tensors.values()
    trained = sum(each.param.numel for each in tensors if each.trainable) / sum(each.param.numel for each in tensors)
    copies = (saves * (each.memory["weights"] * trained + each.memory["optimizer"]) / mesh.dp for each in found.ledgers)
    return (sum(ledger.peak for ledger in found.ledgers) + sum(copies)) / mesh.pp / 2**30


def _limit(hardware: Hardware) -> float:
    """Returns the GiB above which a run is refused.

    It reserves less than the layout search does, so that only a run that surely cannot fit is refused.
    """
    return hardware.memory_gib - min(hardware.reserved_gib, 0.5)


def _refusal(job: Job, found: Estimate, hardware: Hardware, estimator: Estimator) -> str:
    kinds = {kind: size / 2**30 for kind, size in found.fullest.memory.items()}
    kinds["a checkpoint's copy"] = _needed(job, found) - found.memory_gib
    parts = ", ".join(f"{kind} {size:,.1f}" for kind, size in kinds.items() if size >= 0.05)
    return "\n".join(
        [
            f"This run needs {_needed(job, found):,.1f} GiB on each rank ({parts}), and a rank here has "
            f"{hardware.memory_gib:,.1f}.",
            "What would fit:",
            *(f"  {mend}" for mend in _mends(job, hardware, estimator)),
            "`ftrain plan` ranks the layouts for other hardware. train.check_memory=false skips this check.",
        ]
    )


def _mends(job: Job, hardware: Hardware, estimator: Estimator) -> Iterator[str]:
    """Yields what would make the run fit: the mildest change of settings, and the fewest devices of this kind."""
    mesh, backend, spec = job.plan.mesh, job.plan.backend, job.spec

    def needs(changed: Spec, on: Mesh) -> float:
        architecture = Architecture.of(
            job.architecture.origin.changed_to(changed), job.architecture.config.classes, job.data.has_pairs
        )
        plan = architecture.plan(on, backend)
        return _needed(job, estimator(plan, replace(job, spec=changed, plan=plan).optimizer))

    steps: list[tuple[str, object]] = [("microbatch", 1), ("remat", "full")]
    if has_bf16(backend.capability):
        steps.append(("precision", "bf16-pure"))
    changes: list[str] = []
    train = spec.train
    for key, value in (each for each in steps if getattr(spec.train, each[0]) != each[1]):
        changes, train = [*changes, f"train.{key}={value}"], train.model_copy(update={key: value})
        if (need := needs(spec.model_copy(update={"train": train}), mesh)) <= hardware.usable_gib:
            yield f"{' '.join(changes)} ({need:,.1f} GiB)"
            break
    else:
        with suppress(UserError):
            tuned = spec.model_copy(update={"train": train, "lora": spec.lora or LoraSpec()})
            if (need := needs(tuned, mesh)) <= hardware.usable_gib:
                yield f"{' '.join(changes)} lora.rank=8, which trains only adapters ({need:,.1f} GiB)"
    doubled = (replace(mesh, fsdp=mesh.fsdp << shift) for shift in range(1, 11))
    wider = [each for each in doubled if job.pace.unit % each.data_ranks == 0]
    leaner = spec.model_copy(update={"train": spec.train.model_copy(update={"microbatch": 1, "remat": "full"})})
    for changed, also in ((spec, ""), (leaner, " train.microbatch=1 train.remat=full")):
        if wider and needs(changed, wider[-1]) <= hardware.usable_gib:
            larger, need = next((each, need) for each in wider if (need := needs(changed, each)) <= hardware.usable_gib)
            yield f"{larger.size} ranks with this much each, as mesh.fsdp={larger.fsdp}{also} ({need:,.1f} GiB)"
            return
    yield "a smaller model or data.seq_len, or larger devices"
