"""The summaries of tensors that `ftrain verify` compares, and how they are compared, saved and loaded."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor

from ftrain.checkpoint.tensor_files import raw
from ftrain.core import keys
from ftrain.core.errors import UserError
from ftrain.files.text import read_text

LAYERS, TENSORS = "layers.jsonl", "tensors.safetensors"

# A sketch is 16 sums of a tensor's values with random signs. Two sketches are about as far apart as their tensors.
_SKETCH, _SIGNS = 16, 16 * 4099


@dataclass(frozen=True)
class Finding:
    """A summary of one tensor in one step: its statistics, a hash, a sketch, and perhaps its values."""

    step: int
    kind: str
    """The tensor's role: "weight", "input", "activation", "loss", "gradient" or "update"."""
    layer: str
    tensor: str
    shape: list[int]
    statistics: dict[str, float]
    hash: str
    sketch: list[float]
    rounding: float = 0.0
    """The absolute distance that is put down to rounding and allowed, however small the tensor is."""
    values: Tensor | None = field(default=None, compare=False)

    @property
    def key(self) -> str:
        return f"{self.step}/{self.kind}/{self.layer}/{self.tensor}"

    def __str__(self) -> str:
        return f"step {self.step}, layer {self.layer}: the {self.kind} of {self.tensor}"


def finding(step: int, kind: str, layer: str, tensor: str, values: Tensor, rounding: float = 0.0) -> Finding:
    """Summarizes a tensor as a Finding, which keeps an fp32 copy of its values on the CPU."""
    x = values.detach().to("cpu", torch.float32, copy=True).contiguous()
    finite = x.nan_to_num(0, 0, 0).flatten()
    signs = (keys.fold(keys.key("sketch"), torch.arange(min(_SIGNS, x.numel() + -x.numel() % _SKETCH))) & 1) * 2.0 - 1
    sketch = (F.pad(finite, (0, -len(finite) % len(signs))).view(-1, len(signs)) * signs).view(-1, _SKETCH).sum(0)
    statistics = {name: float(getattr(finite, name)()) for name in ("min", "max", "mean", "norm")}
    statistics["non_finite"] = x.numel() - int(x.isfinite().sum())
    digest = xxhash.xxh3_64_hexdigest(raw(x))
    return Finding(step, kind, layer, tensor, list(x.shape), statistics, digest, sketch.tolist(), rounding, x)


@dataclass
class Comparison:
    """A running comparison of two sequences of findings, which keeps the first difference beyond its tolerance."""

    tolerance: float
    update_tolerance: float
    drifts: bool = False
    """Whether each side applies its own updates, so that all steps after the first get `update_tolerance`."""
    compared: int = 0
    worst: dict[str, float] = field(default_factory=dict)
    """The largest relative distance of each kind."""
    fault: str | None = None
    _negligible: set[str] = field(default_factory=set)

    def add(self, found: Iterable[Finding], expected: Iterable[Finding]) -> None:
        """Compares each of `found` with its counterpart in `expected`, up to the first fault.

        `found` must be in the order in which the step computes them, so that the first fault is the cause of the rest.
        """
        others = {each.key: each for each in expected}
        for each in found:
            if self.fault is None:
                self.fault = self._fault(each, others.get(each.key))

    def _fault(self, found: Finding, expected: Finding | None) -> str | None:
        if count := found.statistics["non_finite"]:
            also = " So it is in the other run." if expected and expected.statistics["non_finite"] else ""
            return f"First not finite at {found}, in {count:,.0f} of {math.prod(found.shape):,} values.{also}"
        if expected is None or expected.shape != found.shape or expected.statistics["non_finite"]:
            return f"First difference at {found}, which in the other run is absent, of another shape, or not finite."
        self.compared += 1
        if found.kind == "gradient" and expected.statistics["norm"] < expected.rounding:
            # Adam scales a gradient that is only rounding noise up to a full update, so two runs' updates may differ.
            self._negligible.add(found.tensor)
        if found.hash == expected.hash or (
            self.drifts and self.tolerance and found.kind == "update" and found.tensor in self._negligible
        ):
            return None
        allowed = (
            self.update_tolerance if found.kind == "update" or (self.drifts and found.step > 1) else self.tolerance
        )
        if found.values is not None and expected.values is not None:
            distance = float((found.values - expected.values).norm())
        else:
            distance = math.dist(found.sketch, expected.sketch)
        size = expected.statistics["norm"] + (max(found.rounding, expected.rounding) / allowed if allowed else 0)
        relative = distance / size if size else math.inf
        self.worst[found.kind] = max(self.worst.get(found.kind, 0.0), relative)
        if allowed and relative <= allowed:
            return None
        return f"First difference at {found}: off by {relative:.2g} of its norm, where {allowed:.2g} is allowed."


def between_runs(tolerance: float) -> Comparison:
    """Returns a Comparison for two separate runs, which drift apart, so updates get the tolerance's square root."""
    return Comparison(tolerance, max(tolerance, tolerance**0.5), drifts=True)


def save_findings(folder: Path, findings: Sequence[Finding], with_values: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = ({name: x for name, x in vars(each).items() if name != "values"} for each in findings)
    (folder / LAYERS).write_text("".join(json.dumps(line) + "\n" for line in lines))
    if with_values:
        save_file({each.key: each.values for each in findings if each.values is not None}, folder / TENSORS)


def load_findings(folder: Path) -> list[Finding]:
    values: dict[str, Any] = load_file(folder / TENSORS) if (folder / TENSORS).exists() else {}
    try:
        findings = [
            Finding(**json.loads(line)) for line in read_text(folder / LAYERS, 1 << 30).splitlines() if line.strip()
        ]
    except (json.JSONDecodeError, TypeError) as error:
        raise UserError(f"{folder / LAYERS} is not what `ftrain verify --save` writes. Save it again.") from error
    return [replace(each, values=values.get(each.key)) for each in findings]
