"""A step's line of metrics. On an accelerator it is read one step late, so that the device never waits."""

import resource
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ftrain.compiler.costs.hardware import known_accelerator
from ftrain.compiler.plan import Plan
from ftrain.runtime.host import fastest_products

Line = dict[str, Any]

# Ranks compare notes about this often, since doing it at each step would slow a small model.
AGREE_SECONDS = 0.25
_INNER = ("count", "steps_at_scale")


class _Moment:
    """When the device gets to this point, which on an accelerator is later than when the host does."""

    def __init__(self, device: str) -> None:
        self._time, self._event = (
            time.perf_counter(),
            None if device == "cpu" else torch.Event(device, enable_timing=True),
        )
        if self._event:
            self._event.record()

    def since(self, earlier: "_Moment") -> float:
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1e3


@dataclass(frozen=True)
class _Pending:
    names: list[str]
    values: Tensor
    spans: list[tuple[_Moment, _Moment]]
    facts: Line
    tokens: int


class Meter:
    def __init__(self, plan: Plan, flops: float, peak_tflops: float | None) -> None:
        """`flops` is a step's, over all ranks."""
        self.plan, self.flops, self.lag = plan, flops, lag_for(plan.device)
        self.peak = 1e12 * peak_tflops if peak_tflops else _peak(plan)
        self._peak_is_measured = plan.device == "cpu" and not peak_tflops
        self._since, self._gauged = _Moment(plan.device), 0.0
        self._spans: list[tuple[_Moment, _Moment]] = []
        self._gauges: Line = {}
        # Where the host runs ahead, its own time says little of a step's.
        self._last_seconds = 0.0
        self._pending: deque[_Pending] = deque()

    def add(self, metrics: Mapping[str, Tensor], facts: Line, tokens: int) -> None:
        scalars = {name: x for name, x in metrics.items() if x.ndim == 0 and name not in _INNER}
        values = torch.stack(list(scalars.values())).to("cpu", non_blocking=True)
        now = _Moment(self.plan.device)
        self._pending.append(_Pending(list(scalars), values, [*self._spans, (self._since, now)], facts, tokens))
        self._since, self._spans = now, []

    def restart(self) -> None:
        self._since = _Moment(self.plan.device)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For what is no part of any step."""
        self._spans.append((self._since, _Moment(self.plan.device)))
        yield
        self.restart()

    def lines(self, drain: bool = False) -> Iterator[Line]:
        while len(self._pending) > (0 if drain else self.lag):
            step = self._pending.popleft()
            seconds, ranks = sum(end.since(start) for start, end in step.spans), self.plan.mesh.size
            self._last_seconds = seconds * self.lag
            if self._peak_is_measured:
                # The measurement may have come at a busy moment.
                self.peak = max(self.peak or 0, self.flops / seconds / ranks)
            metrics = dict(zip(step.names, step.values.tolist(), strict=True))
            yield {
                "step": step.facts["step"],
                **metrics,
                "skipped": int(metrics["skipped"]),
                **step.facts,
                "step_seconds": seconds,
                "tokens_per_second": step.tokens / seconds,
                "tokens_per_second_per_device": step.tokens / seconds / ranks,
                "tflops_per_device": self.flops / seconds / ranks / 1e12,
                **({"mfu": self.flops / seconds / ranks / self.peak} if self.peak else {}),
                **self._gauges,
            }

    def agree(self, stop: bool, step_seconds: float) -> tuple[bool, int]:
        """Whether any rank was told to stop, and in how many steps to ask again. The gauges are read meanwhile."""
        if self.plan.mesh.size == 1 and time.perf_counter() - self._gauged < AGREE_SECONDS:
            return stop, 0
        gauges, self._gauged = _gauges(self.plan.device), time.perf_counter()
        notes = torch.tensor([stop, max(step_seconds, self._last_seconds), *gauges.values()], dtype=torch.float64)
        if self.plan.mesh.size > 1:
            dist.all_reduce(notes, dist.ReduceOp.MAX)
        stopping, slowest, *most = notes.tolist()
        self._gauges = dict(zip(gauges, most, strict=True))
        if self.plan.device == "cuda" and find_spec("pynvml"):
            # NVML has errors of its own, and no answer for a part of a GPU.
            with suppress(Exception):
                self._gauges["gpu_utilization"] = torch.cuda.utilization() / 100
        return bool(stopping), int(AGREE_SECONDS / slowest) if self.plan.mesh.size > 1 else 0


def lag_for(device: str) -> int:
    return int(device != "cpu")


def _gauges(device: str) -> dict[str, float]:
    if device != "cpu":
        peaks = torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()
        return {"memory_gib": peaks[0] / 2**30, "reserved_gib": peaks[1] / 2**30}
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return dict.fromkeys(("memory_gib", "reserved_gib"), resident / 2**30)


def _peak(plan: Plan) -> float | None:
    if plan.device == "cpu":
        return _best_product()
    hardware = known_accelerator(plan.device)
    return hardware.peak(plan.precision) if hardware else None


@cache
@fastest_products()
def _best_product() -> float:
    """A CPU has no published peak, so this rank's own best stands in."""
    x, seconds = torch.ones(768, 768), []
    for _ in range(5):
        started = time.perf_counter()
        x @ x
        seconds.append(time.perf_counter() - started)
    return 2 * 768**3 / min(seconds)
