"""`ftrain plan`: the layouts that fit as plain data, and the best few timed for real."""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from ftrain.backends import find_backend
from ftrain.backends.hardware import LOCAL, Hardware
from ftrain.commands.budget import budget
from ftrain.core.errors import UserError
from ftrain.costs.search import Candidate
from ftrain.launch.signals import StopRequest
from ftrain.launch.tasks import Task, run
from ftrain.spec.estimating import hardware_for, layouts_for
from ftrain.spec.job import Job
from ftrain.spec.layout import with_choice
from ftrain.spec.schema import Spec

_TIMED_STEPS, _TIMED_SECONDS = 3, 3.0


def rank_layouts(
    spec: Spec, devices: int | None, hardware: str = LOCAL, measure: int = 0, say: Callable[[str], None] = print
) -> list[dict[str, Any]]:
    """Returns the best layouts that fit, fastest first by prediction.

    With `measure`, it runs that many of the best, and returns only those, in order of their measured time.
    """
    if measure and hardware != LOCAL:
        raise UserError("--measure times layouts on this machine. Use it with --hardware local.")
    devices = devices or find_backend().device_count()
    candidates = layouts_for(spec, devices, hardware)
    figures = hardware_for(spec, hardware, devices)
    if not measure:
        return [_entry(spec, each, figures) for each in candidates]
    timed = []
    for candidate in candidates:
        outcome = _time(with_choice(spec, candidate.choice))
        if isinstance(outcome, str):
            say(f"Dropped {candidate.choice.mesh}, which failed: {outcome}")
            continue
        timed.append(_entry(spec, candidate, figures) | {"measured_seconds": outcome})
        if len(timed) == measure:
            break
    if not timed:
        raise UserError("Every layout failed when it was run. The causes are above.")
    return sorted(timed, key=lambda entry: entry["measured_seconds"])


def _entry(spec: Spec, candidate: Candidate, hardware: Hardware) -> dict[str, Any]:
    choice, stated = candidate.choice, {} if isinstance(spec.mesh, str) else spec.mesh.model_dump()
    overrides = [
        *(f"mesh.{axis}={size}" for axis, size in vars(choice.mesh).items() if size != 1 or stated.get(axis, 1) != 1),
        *([f"sharding.zero1={str(choice.zero1).lower()}"] if choice.zero1 != spec.sharding.zero1 else []),
        f"train.microbatch={choice.microbatch}",
        *([f"train.remat={choice.remat}"] if choice.remat != spec.train.remat else []),
        *([f"pipeline.schedule={choice.schedule}"] if choice.schedule != spec.pipeline.schedule else []),
    ]
    return {
        **vars(choice),
        "mesh": vars(choice.mesh),
        "memory_gib": candidate.estimate.memory_gib,
        **budget(spec, candidate.estimate, hardware),
        "overrides": overrides,
    }


def _time(spec: Spec) -> float | str:
    """Returns the seconds that a step takes, or why it failed. It uses a new process, which may run out of memory."""
    with tempfile.TemporaryDirectory(prefix="ftrain-") as scratch:
        result = Path(scratch, "result.json")
        process = multiprocessing.get_context("spawn").Process(target=_launch, args=(spec, result))
        process.start()
        process.join()
        return json.loads(result.read_text()) if result.exists() else f"it ended with status {process.exitcode}."


def _launch(spec: Spec, result: Path) -> None:
    try:
        run(lambda: (spec, Task(f"{__name__}:time_steps", {"result": result})))
    except Exception as error:
        result.write_text(json.dumps((str(error).strip() or repr(error)).splitlines()[-1]))


def time_steps(job: Job, stop: StopRequest, result: Path) -> None:
    """Times a few training steps after a warm-up, and has rank 0 write their median in seconds to `result`."""
    stop.quit_on_request()
    step = job.make_step()
    state, batch = step.init(), job.largest_batch()

    def one() -> float:
        nonlocal state
        started = time.perf_counter()
        state = step(state, batch)
        float(state.metrics["loss"])
        return time.perf_counter() - started

    one()
    once = one()
    count = job.from_rank_zero(lambda: max(_TIMED_STEPS, int(_TIMED_SECONDS / once)))
    seconds = median(one() for _ in range(count))
    if step.world.rank == 0:
        result.write_text(json.dumps(seconds))
