"""`ftrain run --compile-only`: fills the compiler's cache ahead of a run."""

import time

from ftrain.launch.signals import StopRequest
from ftrain.spec.job import Job
from ftrain.spec.reference import Reference
from ftrain.trainer.memory_check import check_fit
from ftrain.trainer.report.console import Report


def warm_cache(job: Job, stop: StopRequest) -> None:
    """Compiles everything that a run would, by a step of each batch size on random weights. It writes no folder."""
    stop.quit_on_request()
    step, started = job.make_step(), time.perf_counter()
    check_fit(job, step)
    state = step.init()
    for start, _ in job.pace.ramp:
        state = step(state, job.train_batch(start))
    if Reference(job, step).is_needed:
        step.log_probs(state, job.largest_batch())
    if job.data.valid:
        step.evaluate(state, next(job.valid_batches()))
    done = "Compiled" if step.compiler else "Compiling is off, so nothing is cached. Traced"
    Report(0, 1, quiet=step.world.rank > 0).say(f"{done} in {time.perf_counter() - started:.0f} s.")
