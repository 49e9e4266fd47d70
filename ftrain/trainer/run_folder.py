"""The files of a run other than its checkpoints: spec.toml, metrics.jsonl, samples.jsonl and results.json."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from itertools import count, islice
from platform import python_version
from typing import IO, Any

from upath import UPath

from ftrain.checkpoint import storage
from ftrain.checkpoint.history import History
from ftrain.files.run_names import METRICS, RESULTS, SAMPLES, SPEC, SUPERSEDED
from ftrain.trainer.lock import Hold
from ftrain.trainer.report.lines import OPENING, Line, is_metrics, is_sample, parsed

# The first steps compile and warm up, so mean and peak throughput leave them out.
_WARM_UP = 1


class RunFolder:
    """The writer of a run's spec, metrics, samples and results. Only the rank that holds the folder's lock has one."""

    def __init__(self, path: UPath, hold: Hold) -> None:
        self.path, self.hold, self.history = path, hold, History(path)
        self._lines: list[bytes] = []
        self._samples: list[bytes] = []
        self._file: IO[bytes] | None = None

    def supersede(self, after: int) -> UPath | None:
        """Moves the checkpoints past step `after` to a new folder, with a copy of the run's spec, logs and results.

        It returns that folder, or None if there was nothing to put aside.
        """
        later = [step for step in self.history.steps() if step > after]
        if not later and (after or not (self.path / RESULTS).exists()):
            return None
        self.hold.check()
        target = next(path for n in count(1) if not (path := self.path / f"{SUPERSEDED}{n}").exists())
        storage.make_folder(target)
        for name in (SPEC, METRICS, SAMPLES, RESULTS):
            if (self.path / name).exists():
                storage.write_atomically(target / name, (self.path / name).read_bytes())
        for step in later:
            storage.move(self.history.at(step), History(target).at(step))
        return target

    def begin(self, spec: str, step: int) -> None:
        """Writes the spec and opens the logs, dropping their lines past `step`, since those steps will run again."""
        self.hold.check()
        metrics = self.path / METRICS
        self._lines, self._samples = _up_to(step, metrics, is_metrics), _up_to(step, self.path / SAMPLES, is_sample)
        if (self.path / SAMPLES).exists():
            storage.write_atomically(self.path / SAMPLES, b"".join(self._samples))
        storage.write_atomically(self.path / SPEC, spec.encode())
        storage.write_atomically(metrics, b"".join(self._lines))
        (self.path / RESULTS).unlink(missing_ok=True)
        if storage.is_local(metrics):
            self._file = metrics.open("ab", buffering=0)

    def lines(self) -> Iterator[Line]:
        return filter(is_metrics, map(parsed, self._lines))

    def record(self, line: Line) -> None:
        """Appends a line to the metrics, with null for each value that is not finite."""
        # JSON has no NaN.
        finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in line.items()}
        self._lines.append(json.dumps(finite).encode() + b"\n")
        if self._file:
            self._file.write(self._lines[-1])

    def last_steps(self, count: int) -> list[Line]:
        """Returns the metrics of the last `count` training steps, newest first."""
        lines = filter(is_metrics, map(parsed, reversed(self._lines)))
        return list(islice((line for line in lines if "loss" in line), count))

    def record_sample(self, sample: Line) -> None:
        self.hold.check()
        self._samples.append(json.dumps(sample).encode() + b"\n")
        storage.write_atomically(self.path / SAMPLES, b"".join(self._samples))

    def flush(self) -> None:
        """Makes the metrics durable.

        It runs before each checkpoint commits, so that none is ahead of the metrics. An object store cannot append, so
        there the whole file is written again.
        """
        self.hold.check()
        if self._file:
            storage.sync(self.path / METRICS)
        else:
            storage.write_atomically(self.path / METRICS, b"".join(self._lines))

    def finish(self, facts: Mapping[str, Any]) -> None:
        """Closes the metrics, and writes results.json: their summary, together with `facts`."""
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
            "final_valid_loss": None,
            **{f"final_{name}": x for line in lines for name, x in line.items() if name.startswith("valid_")},
            "time_to_train_seconds": sum(line["step_seconds"] for line in steps),
            "mean_tokens_per_second": tokens / seconds if seconds else None,
            "peak_tokens_per_second": max((line["tokens_per_second"] for line in warm), default=None),
            "mean_mfu": sum(line["mfu"] * line["step_seconds"] for line in warm) / seconds
            if seconds and all("mfu" in line for line in warm)
            else None,
            "data_wait_share": sum(line.get("data_wait_seconds", 0) for line in warm) / seconds if seconds else None,
            "peak_memory_gib": max((line["memory_gib"] for line in steps), default=None),
            **facts,
            "versions": {"ftrain": version("ftrain"), "torch": version("torch"), "python": python_version()},
        }
        storage.write_atomically(self.path / RESULTS, json.dumps(results, indent=2).encode())


def _up_to(step: int, file: UPath, is_ours: Callable[[Line], bool]) -> list[bytes]:
    """Returns the lines of a log to keep when a run continues from `step`.

    Lines that something else wrote are kept. A partial line of ours, which a kill can leave, is dropped.
    """

    def stays(line: bytes) -> bool:
        if is_ours(found := parsed(line)):
            return 0 < step >= found["step"]
        return bool(found) or not (line.startswith(OPENING) or OPENING.startswith(line.rstrip(b"\0")))

    return [line + b"\n" for line in (file.read_bytes().splitlines() if file.exists() else ()) if stays(line)]
