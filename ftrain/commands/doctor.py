"""`ftrain doctor`: what this machine has, and how its fast kernels compare with their plain definitions."""

import platform
from importlib import metadata
from typing import Any

import torch

from ftrain.backends import Backend
from ftrain.backends.checking.checker import Checker
from ftrain.backends.checking.verdicts import Check, Status, Verdict
from ftrain.backends.fast_kernel import FastKernel
from ftrain.core.precision import PRECISIONS

_WORST_FIRST = [Status.FAILED, Status.UNCHECKED, Status.PASSED]


def examine(backend: Backend) -> dict[str, Any]:
    """Returns the report. It checks each kernel afresh, in its typical variant and in all that runs here have used."""
    precision = PRECISIONS[backend.precision]
    checker = Checker(backend, None)
    usable = {kernel.name: kernel for kernel in backend.kernels if backend.can_use(kernel)}
    checks = {check for check in checker.checks_asked_for() if check.kernel in usable}
    for kernel in usable.values():
        checks.add(Check.of(kernel.name, {"dtype": precision.compute} | kernel.typical))
    verdicts = checker.run(checks)
    obstacle = backend.obstacle_to_compiling(precision)
    return {
        "versions": _versions() | backend.versions(),
        "devices": [backend.describe_device(index) for index in range(backend.device_count())],
        "precision": precision.name,
        "compilers": backend.compilers(),
        "compiles": obstacle is None,
        "obstacle_to_compiling": obstacle,
        "kernels": [_kernel_entry(backend, kernel, verdicts) for kernel in backend.kernels],
    }


def _versions() -> dict[str, str | None]:
    try:
        ftrain = metadata.version("ftrain")
    except metadata.PackageNotFoundError:
        ftrain = None
    return {"ftrain": ftrain, "python": platform.python_version(), "torch": str(torch.__version__)}


def _kernel_entry(backend: Backend, kernel: FastKernel, verdicts: dict[Check, Verdict]) -> dict[str, Any]:
    """Describes a kernel by its worst variant."""
    entry: dict[str, Any] = {"name": kernel.name, "used": False, "error": None, "tolerance": None}
    if not backend.can_use(kernel):
        reason = "Triton cannot build here" if kernel.runs_on(backend.capability) else "this device does not have it"
        return entry | {"status": "unavailable", "reason": reason, "variant": None}
    checks = [check for check in verdicts if check.kernel == kernel.name]
    worst = min(checks, key=lambda check: _rank(verdicts[check]))
    verdict = verdicts[worst]
    return entry | {
        "used": verdict.status == Status.PASSED or not backend.self_checks,
        "error": verdict.error,
        "tolerance": verdict.tolerance,
        "status": verdict.status.value,
        "reason": verdict.reason,
        "variant": dict(worst.settings),
    }


def _rank(verdict: Verdict) -> tuple[int, float]:
    return _WORST_FIRST.index(verdict.status), -(verdict.error or 0) / (verdict.tolerance or 1)
