"""A step's line of metrics. On an accelerator it is read one step late, so that the device never waits."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftrain.backends.base import Moment
from ftrain.plan.plan import Plan
from ftrain.runtime.hosts import hosts

Line = dict[str, Any]

_GAUGE_SECONDS = 0.25
_INNER = ("count", "steps_at_scale")


@dataclass(frozen=True)
class _Pending:
    """A step's metrics and timing, which have not been read yet and may still be on their way from the device."""

    names: list[str]
    values: Tensor
    spans: list[tuple[Moment, Moment]]
    facts: Line
    tokens: int
    rows: int


class Meter:
    """The timer of a run's steps, which turns their metrics into log lines with throughput, MFU and memory."""

    def __init__(self, plan: Plan, flops: float, peak_tflops: float | None) -> None:
        """Starts the timer. `flops` is the number of FLOPs for one row, over all ranks."""
        self.plan, self.flops, self.lag = plan, flops, lag_for(plan)
        self.peak = 1e12 * peak_tflops if peak_tflops else plan.backend.peak_flops(plan.precision)
        self._peak_is_measured = plan.backend.is_host and not peak_tflops
        self._since, self._gauged = plan.backend.moment(), 0.0
        self._spans: list[tuple[Moment, Moment]] = []
        self._gauges: Line = {}
        self.device_seconds = 0.0
        """The last step's duration on an accelerator, or 0 on a CPU. The host runs ahead, so its time says little."""
        self._pending: deque[_Pending] = deque()

    def add(self, metrics: Mapping[str, Tensor], facts: Line, tokens: int, rows: int) -> None:
        """Ends a step's timing, and starts to copy its metrics to the host without waiting for them.

        Of those that are no scalars, it keeps the extremes, over all whose names agree up to a slash.
        """
        scalars = {name: x for name, x in metrics.items() if x.ndim == 0 and name not in _INNER}
        arrays: dict[str, list[Tensor]] = defaultdict(list)
        for name, x in metrics.items():
            arrays[name.partition("/")[0]] += [x.flatten()] * bool(x.ndim and x.numel())
        for name, parts in arrays.items():
            scalars |= zip((f"{name}_min", f"{name}_max"), torch.cat(parts).aminmax(), strict=True) if parts else ()
        values = torch.stack(list(scalars.values())).to("cpu", non_blocking=True)
        now = self.plan.backend.moment()
        self._pending.append(_Pending(list(scalars), values, [*self._spans, (self._since, now)], facts, tokens, rows))
        self._since, self._spans = now, []

    def restart(self) -> None:
        self._since = self.plan.backend.moment()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time spent in the block out of the step's time."""
        self._spans.append((self._since, self.plan.backend.moment()))
        yield
        self.restart()

    def lines(self, drain: bool = False) -> Iterator[Line]:
        """Yields a line for each unread step. On an accelerator the newest is held back, unless `drain` is set."""
        while len(self._pending) > (0 if drain else self.lag):
            step = self._pending.popleft()
            seconds, ranks = sum(end.since(start) for start, end in step.spans), self.plan.mesh.size
            self.device_seconds, rate = seconds * self.lag, self.flops * step.rows / seconds / ranks
            if self._peak_is_measured:
                # A CPU's peak is measured, and comes out too low if the machine was busy then.
                self.peak = max(self.peak or 0, rate)
            metrics = dict(zip(step.names, step.values.tolist(), strict=True))
            yield {
                "step": step.facts["step"],
                **metrics,
                "skipped": int(metrics["skipped"]),
                **step.facts,
                "step_seconds": seconds,
                "tokens_per_second": step.tokens / seconds,
                "tokens_per_second_per_device": step.tokens / seconds / ranks,
                "tflops_per_device": rate / 1e12,
                **({"mfu": rate / self.peak} if self.peak else {}),
                **self._gauges,
            }

    def share(self, *notes: float) -> list[float]:
        """Returns the maximum of each of `notes` over all ranks, and updates the memory gauges in the same exchange."""
        if self.plan.mesh.size == 1 and time.perf_counter() - self._gauged < _GAUGE_SECONDS:
            return list(notes)
        gauges, self._gauged = self.plan.backend.gauges(), time.perf_counter()
        largest = hosts(self.plan.mesh.size > 1).largest(*notes, *gauges.values())
        self._gauges = dict(zip(gauges, largest[len(notes) :], strict=True))
        if (utilization := self.plan.backend.utilization()) is not None:
            self._gauges["gpu_utilization"] = utilization
        return largest[: len(notes)]


def lag_for(plan: Plan) -> int:
    """Returns the number of steps by which the reading of metrics trails the device."""
    return int(not plan.backend.is_host)
