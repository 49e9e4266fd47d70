"""A preference run's pass over its pairs with the starting weights, before the first step."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from xxhash import xxh3_64_hexdigest

from ftrain.checkpoint.history import History
from ftrain.checkpoint.storage import locate
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.spec.reference import Reference
from ftrain.trainer.identity import weights_mark
from ftrain.trainer.report.console import Report
from ftrain.trainer.resume import Start


def reference_name(job: Job, start: Start) -> str | None:
    """Names the file of a run's reference by all that decides it, so that a new run in the folder does not take it."""
    if not job.data.has_pairs:
        return None
    digest = xxh3_64_hexdigest(repr((job.identity, start.weights, job.plan.precision.name)).encode())
    return start.run.get("reference") or f"{digest}.safetensors"


def complete_reference(
    job: Job,
    step: Step,
    state: State,
    name: str,
    began_with: dict[str, Any] | None,
    report: Report,
    is_stopped: Callable[[], bool],
) -> None:
    """Makes sure that every pair which the rest of the run will see has its values, unless the run is stopped first.

    `began_with` is the mark of the starting weights.
    """
    reference = Reference(job, step, History(locate(job.spec.out)).reference_at(name))
    reference.load()
    if not (missing := reference.missing(range(*map(job.pace.rows_at, (state.step, job.last_step))))):
        return
    if state.step and job.from_rank_zero(lambda: _sample(weights_mark(job, may_fetch=True)) != _sample(began_with)):
        raise UserError(
            f"The run has pairs that its reference has not scored, and model.weights, {job.spec.model.weights}, is "
            "gone or changed. Put those weights back, or keep the run's length and data as they were."
        )
    report.say(f"Scoring {len(missing):,} batches of pairs with the reference, once.")
    started = time.perf_counter()
    with closing(reference.compute(job.starting_weights(step) if state.step else state, missing)) as progress:
        for done in progress:
            report.busy(f"reference {done:,}/{len(missing):,}")
            if is_stopped():
                return
    report.say(f"The reference took {time.perf_counter() - started:,.1f} s.")


def _sample(mark: dict[str, Any] | None) -> str | None:
    return mark["sample"] if mark else None
