"""The names in a run's folder."""

from typing import Any

SPEC, METRICS, SAMPLES, RESULTS = "spec.toml", "metrics.jsonl", "samples.jsonl", "results.json"
SUPERSEDED = "superseded-"


def home_of(run: Any) -> Any:
    """Checkpoints that were put aside still use the files of the run that they came from."""
    return run.parent if run.name.startswith(SUPERSEDED) else run
