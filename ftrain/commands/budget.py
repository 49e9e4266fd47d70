"""What a layout's predicted step means for a whole run, as plain data that `plan` and `inspect-sharding` share."""

from typing import Any

from ftrain.backends.hardware import Hardware
from ftrain.costs.estimate import Estimate
from ftrain.spec.layout import stated_pace
from ftrain.spec.schema import Spec

_ASSUMED = (
    "efficiency",
    "cluster_efficiency",
    "memory_gbps",
    "link_gbps",
    "network_gbps",
    "node",
    "is_guess",
)


def budget(spec: Spec, estimate: Estimate, hardware: Hardware) -> dict[str, Any]:
    """Returns a step's time and its parts, the run's days, and the figures that they rest on.

    `days` is None for a run whose length is in epochs, since the data is not read.
    """
    timing, pace, devices = estimate.timing(hardware), stated_pace(spec), estimate.plan.mesh.size
    rows = pace.rows_at(spec.train.steps) if spec.train.steps else (spec.train.tokens or 0) / spec.data.seq_len
    peak = hardware.peak(estimate.plan.precision)
    return {
        "step_seconds": timing.seconds,
        "compute_seconds": timing.compute,
        "traffic_seconds": timing.traffic,
        "bubble": timing.bubble,
        "tokens_per_second_per_device": pace.batch * spec.data.seq_len / timing.seconds / devices,
        "mfu": estimate.flops / timing.seconds / devices / peak,
        "days": rows / pace.batch * timing.seconds / 86400 or None,
        "assumed": {"tflops": peak / 1e12} | {name: getattr(hardware, name) for name in _ASSUMED},
    }
