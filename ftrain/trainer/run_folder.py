"""The files of a run other than its checkpoints: spec.toml, metrics.jsonl and results.json."""

import json
import math
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from itertools import count
from platform import python_version
from typing import IO, Any

from upath import UPath

from ftrain.checkpoint import storage
from ftrain.checkpoint.history import History

SPEC, METRICS, RESULTS = "spec.toml", "metrics.jsonl", "results.json"

Line = Mapping[str, Any]

# The first steps compile and warm up, so mean and peak throughput leave them out.
_WARM_UP = 1


class RunFolder:
    """Only the rank that holds the folder's lock makes one."""

    def __init__(self, path: UPath) -> None:
        self.path, self.history = path, History(path)
        self._lines: list[bytes] = []
        self._file: IO[bytes] | None = None

    def supersede(self, after: int) -> UPath | None:
        """Moves the checkpoints past step `after` out of the way, with a copy of the files that tell of them."""
        later = [step for step in self.history.steps() if step > after]
        if not later:
            return None
        target = next(path for n in count(1) if not (path := self.path / f"superseded-{n}").exists())
        storage.make_folder(target)
        for name in (SPEC, METRICS, RESULTS):
            if (self.path / name).exists():
                storage.write_atomically(target / name, (self.path / name).read_bytes())
        for step in later:
            storage.move(self.history.at(step), History(target).at(step))
        return target

    def begin(self, spec: str, step: int) -> None:
        """Continues from `step`: the lines of later steps, whose weights are gone, will be written again."""
        metrics = self.path / METRICS
        old = metrics.read_bytes().splitlines() if step and metrics.exists() else []
        self._lines = [line + b"\n" for line in old if (_parsed(line) or {}).get("step", math.inf) <= step]
        storage.write_atomically(self.path / SPEC, spec.encode())
        storage.write_atomically(metrics, b"".join(self._lines))
        (self.path / RESULTS).unlink(missing_ok=True)
        if storage.is_local(metrics):
            self._file = metrics.open("ab", buffering=0)

    def lines(self) -> Iterator[Line]:
        return (json.loads(line) for line in self._lines)

    def record(self, line: Line) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in line.items()}
        self._lines.append(json.dumps(finite).encode() + b"\n")
        if self._file:
            self._file.write(self._lines[-1])

    def flush(self) -> None:
        """Comes before each commit, so that no checkpoint is ahead of the metrics. A store cannot append."""
        if self._file:
            storage.sync(self.path / METRICS)
        else:
            storage.write_atomically(self.path / METRICS, b"".join(self._lines))

    def finish(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        self.flush()
        if self._file:
            self._file.close()
        lines = list(self.lines())
        steps = [line for line in lines if "loss" in line]
        warm = steps[_WARM_UP:] or steps
        seconds = sum(line["step_seconds"] for line in warm)
        tokens = sum(line["tokens_per_second"] * line["step_seconds"] for line in warm)
        results = {
            "final_loss": steps[-1]["loss"] if steps else None,
            "final_valid_loss": next((line["valid_loss"] for line in reversed(lines) if "valid_loss" in line), None),
            "time_to_train_seconds": sum(line["step_seconds"] for line in steps),
            "mean_tokens_per_second": tokens / seconds if seconds else None,
            "peak_tokens_per_second": max((line["tokens_per_second"] for line in warm), default=None),
            **facts,
            "versions": {"ftrain": version("ftrain"), "torch": version("torch"), "python": python_version()},
        }
        storage.write_atomically(self.path / RESULTS, json.dumps(results, indent=2).encode())
        return results


def _parsed(line: bytes) -> Line | None:
    """A kill can leave half a line."""
    try:
        return json.loads(line)
    except ValueError:
        return None
