"""The names of the files in a run's folder."""

from typing import Any

SPEC, METRICS, SAMPLES, RESULTS = "spec.toml", "metrics.jsonl", "samples.jsonl", "results.json"
BEST = "best"
"""RUN/best is no file: it stands for the checkpoint that the newest one names as the best."""
SUPERSEDED = "superseded-"


def home_of(run: Any) -> Any:
    """Returns the parent of a "superseded-" folder, whose checkpoints still use that run's files, and else `run`."""
    return run.parent if run.name.startswith(SUPERSEDED) else run
