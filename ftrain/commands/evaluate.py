"""`ftrain eval`: one exact pass of a run's checkpoint over validation data."""

import json
import math
from collections import deque
from dataclasses import replace
from functools import partial

from ftrain.checkpoint.frozen import sample_of
from ftrain.core.errors import UserError
from ftrain.interop.api import TrainedModel
from ftrain.launch.signals import StopRequest
from ftrain.runtime.step import Step
from ftrain.spec.architecture import Architecture
from ftrain.spec.datasets import Datasets
from ftrain.spec.job import Job
from ftrain.spec.origin import Origin
from ftrain.spec.reference import Reference
from ftrain.spec.saved import StoredReference, TrainedOn
from ftrain.spec.schema import Spec
from ftrain.trainer.report.console import Report
from ftrain.trainer.validation import validate


def _contents(fingerprint: str) -> list[str]:
    """Returns the fingerprint of each source in a mix, without its share, which depends on the length of a row."""
    return [part.partition("*")[0] for part in fingerprint.split()]


def _require_held_out(job: Job, run: TrainedOn) -> None:
    if not isinstance(share := job.spec.data.valid, float) or job.data.is_endless:
        return
    spec = job.spec.model_copy(update={"data": job.spec.data.model_copy(update={"valid": run.held_out})})
    data = job.data if share == run.held_out else Datasets(job.architecture.origin.changed_to(spec))
    is_same = _contents(run.fingerprint) == _contents(data.train.fingerprint)
    if run.has_same_name and run.has_same_tokenizer and not is_same:
        raise UserError(
            "data.train has changed since the run, so its share data.valid may now hold what was trained on. "
            "Put the data back, or give data.valid=FILE."
        )
    if (is_same or run.has_same_name) and share > (run.held_out or 0):
        raise UserError(
            f"data.valid = {share} would score what was trained on, since the run held out {run.held_out or 'none'} of "
            "data.train. Give no more than that, or data.valid=FILE."
        )


def _complete_reference(job: Job, step: Step, run: StoredReference | None) -> None:
    """Scores the pairs that the run has not, with the weights that it started from."""
    (reference := Reference(job, step, run.file if run else None)).load()
    if not (missing := reference.missing(None)):
        return
    if run is None:
        raise UserError("The data has preference pairs, and the run did not train on pairs. Give data like its own.")
    # The code of a model of one's own is the one that this job has already been allowed to load.
    config, spec = job.architecture.config, Spec.model_validate(run.spec | {"checkpoint": {"resume": "never"}})
    model = spec.model.model_copy(update={"name": getattr(config, "name", None)})
    origin = Origin(spec.model_copy(update={"model": model, "objective": None, "dpo": None}))
    weights = None
    if start := origin.pretrained:
        if sample_of(Architecture.of(origin, None).weights) != run.sample:
            raise UserError(f"The weights at {model.weights} are no longer the run's reference. Put those back.")
        weights = TrainedModel(replace(start.merged(), tensors=partial(start.merged().tensors_for, config)))
    deque(reference.compute(step.init(job.spec.seed, weights=weights), missing), 0)


def evaluate_run(
    job: Job,
    stop: StopRequest,
    as_json: bool,
    step_number: int,
    trained_on: TrainedOn,
    reference: StoredReference | None,
) -> None:
    """Evaluates the job's weights and prints the results. It refuses a share of data.train that the run trained on."""
    stop.quit_on_request()
    _require_held_out(job, trained_on)
    step = job.make_step()
    if job.data.has_pairs:
        _complete_reference(job, step, reference)
    means = validate(step, state := job.first_state(step), job.valid_batches())
    assert means is not None
    means |= job.call_hook("eval", state, {name: x for name, x in means.items() if name != "count"})
    found = {"step": step_number, "pairs" if job.data.has_pairs else "targets": int(means.pop("count")), **means}
    if "accuracy" not in found and not (job.data.has_pairs or job.spec.objective):
        found["perplexity"] = math.exp(min(found["loss"], 700))
    # The JSON also has each metric under its name in metrics.jsonl.
    named = {f"valid_{name}": means[name] for name in means}
    if as_json and step.world.rank == 0:
        print(json.dumps({name: x if math.isfinite(x) else None for name, x in (found | named).items()}), flush=True)
    elif not as_json:
        report = Report(0, 1, quiet=step.world.rank > 0)
        report.say("  ".join(f"{name} {x:,}" if isinstance(x, int) else f"{name} {x:.4f}" for name, x in found.items()))
