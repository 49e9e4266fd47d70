"""Runs the steps of `ftrain verify`, and reports what the comparison found."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ftrain.backends import backend_for
from ftrain.commands.verify.findings import Comparison, Finding, between_runs, finding, load_findings, save_findings
from ftrain.commands.verify.probing import on_rank_zero, probe_layout, probe_reference
from ftrain.core import tree
from ftrain.core.errors import RunError, UserError
from ftrain.core.tree import Tree
from ftrain.launch.signals import StopRequest
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.spec.pace import Pace
from ftrain.trainer.report.console import Report

TOLERANCES = {"fp32": 2e-4, "fp16": 0.02, "bf16": 0.1, "bf16-pure": 0.1, "fp8": 0.4}

# The reference holds the whole batch at once, so a larger one is cut down.
_MOST_TOKENS = 8192


@dataclass(frozen=True)
class Options:
    """The command-line options of `ftrain verify`."""

    steps: int = 2
    tolerance: float | None = None
    save: Path | None = None
    tensors: bool = False
    against: Path | None = None


def verify(job: Job, stop: StopRequest, **options: object) -> None:
    """Runs a few steps, and raises at the first tensor that differs from the reference's or from a saved run's."""
    stop.quit_on_request()
    chosen, plan = Options(**options), job.plan  # type: ignore[arg-type]
    if chosen.save and chosen.save.exists() and not (chosen.save.is_dir() and not any(chosen.save.iterdir())):
        raise UserError(f"{chosen.save} already exists, and --save replaces nothing. Give a new or empty folder.")
    others = load_findings(chosen.against) if chosen.against else None
    microbatches, rows = plan.split(job.batch)
    if others and (batch := next((each.shape[0] for each in others if each.kind == "input"), None)):
        job = replace(job, pace=Pace.constant(batch))
    elif job.batch * job.spec.data.seq_len > _MOST_TOKENS:
        fewer = plan.mesh.data_ranks * rows * min(microbatches, 2 * plan.mesh.pp)
        job = replace(job, pace=Pace.constant(fewer), plan=replace(plan, microbatch=rows))
    step = job.make_step()
    say = Report(0, 1, quiet=step.world.rank > 0).say
    say(
        f"Verifying {plan.mesh}, {plan.precision.name}, {'compiled' if step.compiler else 'eager'}, against "
        f"{chosen.against or 'one eager fp32 process'}: {chosen.steps} steps of {job.batch:,} x "
        f"{job.spec.data.seq_len:,} tokens."
    )
    tolerance = TOLERANCES[plan.precision.name] if chosen.tolerance is None else chosen.tolerance
    # Muon iterates in bf16 on an accelerator, and the reference is on the CPU.
    iterates_narrowly = job.spec.optimizer.name == "muon" and plan.backend.muon_dtype != torch.float32
    comparison = Comparison(tolerance, max(tolerance, TOLERANCES["bf16"] * iterates_narrowly))
    comparison = comparison if others is None else between_runs(tolerance)
    kept: list[Finding] = []
    for found, expected in _steps(job, step, chosen.steps, comparison.tolerance):
        comparison.add(found, expected() if others is None else others)
        kept += [each if chosen.tensors else replace(each, values=None) for each in found] if chosen.save else []
    if chosen.save and step.world.rank == 0:
        save_findings(chosen.save, kept, chosen.tensors)
    conclude(job.from_rank_zero(lambda: comparison), say)


def compare_saved(first: Path, second: Path, tolerance: float | None) -> None:
    """Compares two folders that `ftrain verify --save` wrote, without running a step."""
    comparison = between_runs(TOLERANCES["fp32"] if tolerance is None else tolerance)
    comparison.add(load_findings(first), load_findings(second))
    conclude(comparison, Report(0, 1, quiet=False).say)


def conclude(comparison: Comparison, say: Callable[[str], None]) -> None:
    """Raises the comparison's first fault, or else reports how closely the tensors agree."""
    if comparison.fault:
        raise RunError(comparison.fault)
    if not comparison.compared:
        raise UserError("There was no tensor to compare. Give folders that `ftrain verify --save` has filled.")
    worst = ", ".join(f"{kind} {distance:.1g}" for kind, distance in comparison.worst.items())
    closeness = f"within their tolerance (of their norms, at most: {worst})" if worst else "to the bit"
    say(f"Verified: all {comparison.compared:,} tensors agree {closeness}.")


def _steps(
    job: Job, step: Step, count: int, tolerance: float
) -> Iterator[tuple[list[Finding], Callable[[], list[Finding]]]]:
    """Runs `count` steps.

    On rank 0, it yields the layout's findings with a function that returns the reference's. Each of the reference's
    steps starts from the layout's weights, and each of its updates from the layout's gradients. A difference then shows
    where it arises, and Adam cannot magnify mere rounding.
    """
    plan, state = job.plan, job.first_state(step)
    is_first, params = step.world.rank == 0, on_rank_zero(step, state.params)
    last_place = torch.finfo(plan.precision.storage).eps

    def trained(values: Tree[Tensor]) -> Tree[Tensor]:
        return tree.map_with_path(lambda path, x: x if plan.tensors[path].trainable else None, values)

    def per_weight(number: int, kind: str, values: Tree[Tensor]) -> list[Finding]:
        weights = tree.flatten(params)
        return [
            finding(
                number,
                kind,
                plan.model.piece_name(plan.tensors[path].readers[0]),
                path,
                x,
                last_place * float(weights[path].norm()),
            )
            for path, x in tree.flatten(values).items()
        ]

    def starting_weights() -> list[Finding]:
        given, seeded = job.architecture.weights, plan.model.init(job.spec.seed)
        return per_weight(0, "weight", tree.map_with_path(lambda p, x: given[p].whole() if p in given else x, seeded))

    if is_first:
        yield per_weight(0, "weight", params), starting_weights
    moments = job.optimizer.init(trained(params)) if is_first else None
    for number in range(1, count + 1):
        batch = job.train_batch(number - 1)
        probe, grads, metrics = probe_layout(step, state, batch)
        state = step.update(state, grads, metrics)
        after = on_rank_zero(step, state.params)

        def reference(
            number: int = number, batch: Tree = batch, probe: Tree = probe, before: Tree = params
        ) -> list[Finding]:
            nonlocal moments
            with backend_for("cpu").computing():
                plain = probe_reference(plan, before, batch, job.spec.seed, number - 1)
            found = list(plain.findings(plan, number, tolerance))
            own = trained(before)
            gradients = tree.map_with_path(
                lambda path, _: probe.gradients[path].to(plan.precision.storage).float(), own
            )
            updates, moments = job.optimizer.update(gradients, moments, own)
            return found + per_weight(number, "update", tree.map(lambda p, u: (p + u) - p, own, updates))

        if probe:
            inputs = [finding(number, "input", "batch", name, x) for name, x in batch.items()]
            yield inputs, inputs.copy
            moved = per_weight(number, "update", tree.map(torch.sub, trained(after), params))
            yield [*probe.findings(plan, number, tolerance), *moved], reference
        params = after
