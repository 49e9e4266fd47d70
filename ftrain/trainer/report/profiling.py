"""The spec's [profile]: torch's profiler on its schedule, or a window of steps for Nsight."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import profiler
from upath import UPath

from ftrain.checkpoint import storage
from ftrain.core.errors import UserError
from ftrain.plan.plan import Plan
from ftrain.spec.schema import ProfileSpec

FOLDER = "profile"


def check_profile(spec: ProfileSpec | None, plan: Plan, out: str) -> None:
    """Raises if the spec's [profile] cannot work with this run's ranks, device or `out`."""
    if spec is None:
        return
    if (last := max(spec.ranks, default=0)) >= plan.mesh.size:
        raise UserError(f"profile.ranks has {last}, and the ranks are 0 to {plan.mesh.size - 1}. Give some of those.")
    if spec.nsight and (plan.backend.nsight() is None or spec.nsight[0] > spec.nsight[1]):
        raise UserError(
            "profile.nsight needs a CUDA device, and a first step that is not after the last. Remove it, or mend it."
        )
    if not spec.nsight and not storage.is_local(storage.locate(out)):
        raise UserError("[profile] writes its traces to a local disk. Give this run a local `out`.")


@contextmanager
def profiling(
    spec: ProfileSpec | None, plan: Plan, rank: int, out: UPath, first: int, say: Callable[[str], None]
) -> Iterator[Callable[[int], None]]:
    """Yields what to call after each step, with its number. `first` is the step that the run starts from."""
    if spec is None or (spec.ranks and rank not in spec.ranks):
        yield lambda step: None
    elif spec.nsight and (capture := plan.backend.nsight()):
        with ExitStack() as window:
            (follow := _nsight(window, capture, *spec.nsight))(first)
            yield follow
    else:
        with _torch_profiler(spec, plan, out / FOLDER, rank, first, say) as running:
            yield lambda step: running.step()


def _nsight(window: ExitStack, capture: AbstractContextManager, start: int, stop: int) -> Callable[[int], None]:
    def follow(done: int) -> None:
        if done + 1 == start:
            window.enter_context(capture)
        elif done == stop:
            window.close()

    return follow


def _torch_profiler(
    spec: ProfileSpec, plan: Plan, folder: UPath, rank: int, first: int, say: Callable[[str], None]
) -> Any:
    def finished(running: Any) -> None:
        stem = folder / f"rank-{rank}-step-{first + running.step_num}"
        storage.make_folder(folder)
        running.export_chrome_trace(f"{stem}.json")
        table = _costliest(running.key_averages(group_by_input_shape=spec.shapes), spec, plan.backend.is_host)
        stem.with_suffix(".txt").write_text(table + "\n")
        say(f"{table}\nThe trace is {stem}.json; ui.perfetto.dev opens it.")

    return profiler.profile(
        schedule=profiler.schedule(wait=spec.wait, warmup=spec.warmup, active=spec.active, repeat=spec.repeat),
        on_trace_ready=finished,
        record_shapes=spec.shapes,
        profile_memory=spec.memory,
        with_stack=spec.stack,
        with_flops=spec.flops,
    )


def _costliest(events: Any, spec: ProfileSpec, is_host: bool) -> str:
    def own(event: Any) -> float:
        return event.self_cpu_time_total if is_host else event.self_device_time_total

    # On an accelerator, an operator and a named range each repeat the time of their kernels.
    is_kernel = (each.device_type != torch.autograd.DeviceType.CPU and not each.is_user_annotation for each in events)
    events = events if is_host else list(compress(events, is_kernel))
    total = sum(map(own, events)) or 1
    lines = [f"{'operator':48}{'ms a step':>10}{'share':>7}{'calls':>7}{'GFLOP' * spec.flops:>8}"]
    for event in sorted(events, key=own, reverse=True)[: spec.top]:
        name = f"{event.key} {event.input_shapes or ''}"[:47]
        flops = f"{(event.flops or 0) / spec.active / 1e9:8.2f}" * spec.flops
        milliseconds, calls = own(event) / spec.active / 1e3, event.count // spec.active
        lines.append(f"{name:48}{milliseconds:10.2f}{own(event) / total:7.0%}{calls:7}{flops}")
    return "\n".join(line.rstrip() for line in lines)
