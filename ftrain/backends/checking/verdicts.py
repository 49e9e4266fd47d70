"""What the self-check asks, and what it answers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import fx

from ftrain.backends.checking.comparing import Deviation
from ftrain.backends.fast_kernel import FastKernel, Variant


@dataclass(frozen=True)
class Check:
    """One variant of one kernel, as plain values that can be hashed, sent to other ranks and stored as JSON."""

    kernel: str
    settings: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(kernel: str, variant: Variant) -> "Check":
        settings: list[tuple[str, Any]] = []
        for name, setting in sorted(variant.items()):
            if isinstance(setting, torch.dtype):
                settings.append((name, str(setting)))
            else:
                settings.append((name, tuple(setting) if isinstance(setting, list | tuple) else setting))
        return Check(kernel, tuple(settings))

    @property
    def variant(self) -> Variant:
        variant = dict(self.settings)
        for name, setting in self.settings:
            if isinstance(setting, str) and setting.startswith("torch."):
                variant[name] = getattr(torch, setting.removeprefix("torch."))
        return variant

    @property
    def description(self) -> str:
        """The variant in words, such as "dtype=torch.bfloat16, head_size=128"."""
        return ", ".join(f"{name}={setting}" for name, setting in self.settings)


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNCHECKED = "unchecked"
    """The check could not be completed, for a cause that may pass, such as a lack of memory."""


@dataclass(frozen=True)
class Verdict:
    """The outcome of a Check."""

    status: Status
    reason: str | None = None
    """Why it did not pass."""
    error: float | None = None
    """The largest relative error of any row, if the kernel gave finite results."""
    tolerance: float | None = None

    @staticmethod
    def of(deviation: Deviation) -> "Verdict":
        error, tolerance = deviation
        if error <= tolerance:
            return Verdict(Status.PASSED, None, error, tolerance)
        if math.isinf(error):
            return Verdict(Status.FAILED, "a result is not finite, or has the wrong shape or indices", None, tolerance)
        reason = f"it is {error:.2g} away from its plain definition, where rounding explains {tolerance:.2g}"
        return Verdict(Status.FAILED, reason, error, tolerance)


def checks_for(kernels: Sequence[FastKernel], nodes: Iterable[fx.Node]) -> set[Check]:
    """Returns a Check for each variant of `kernels` that these nodes would run."""
    checks = set()
    for node in nodes:
        for kernel in kernels:
            variant = kernel.variant_in(node)
            if variant is not None:
                checks.add(Check.of(kernel.name, variant))
    return checks
