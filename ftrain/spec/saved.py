"""Builds the spec with which `ftrain eval` and `ftrain predict` use a run's checkpoint."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from upath import UPath

from ftrain.checkpoint.history import History, newest_checkpoint, require_checkpoint
from ftrain.checkpoint.manifest import read_manifest
from ftrain.checkpoint.storage import locate
from ftrain.core.errors import UserError
from ftrain.core.redaction import redacted
from ftrain.data.sources import RANDOM
from ftrain.files.run_names import home_of
from ftrain.interop.importing import open_weights
from ftrain.interop.trust import require_trusted
from ftrain.spec.loading import spec_from
from ftrain.spec.moving import as_moved
from ftrain.spec.schema import Spec

_LONGEST_TEXT = 2048
_KEPT_BY_THE_RUN = ("tokenizer", "template", "template_arguments")


class TrainedOn(NamedTuple):
    """What a checkpoint was trained on, so that `ftrain eval` can refuse to score training data."""

    fingerprint: str
    held_out: float | None
    """The share of data.train that the run held out for validation, if any."""
    has_same_name: bool
    """Whether the evaluation's data.train names the same sources as the run's."""
    has_same_tokenizer: bool


class StoredReference(NamedTuple):
    """What a preference run keeps of its reference."""

    file: UPath
    spec: dict[str, Any]
    sample: str | None
    """The checksum by which its starting weights are recognized."""


def spec_for_evaluation(
    run: str, overrides: Sequence[str], base: str | None, code: str | None
) -> tuple[Spec, dict[str, Any]]:
    """Returns the spec that evaluates a run's checkpoint, and the arguments about the run for `evaluate_run`.

    The run's layout is dropped, since this may be another machine.
    """
    checkpoint = require_checkpoint(run)
    manifest = read_manifest(checkpoint)
    if "spec" not in manifest.run:
        raise UserError(f"{checkpoint} was written by ft.save, so it names no model or data. Read it with ft.load.")
    is_in_run = checkpoint.parent.name == "checkpoints"
    saved = (as_moved(manifest.run, str(home_of(checkpoint.parent.parent))) if is_in_run else manifest.run)["spec"]
    classes = manifest.run["model"].get("classes")
    table = {
        "seed": saved["seed"],
        "out": saved["out"],
        "model": {
            "weights": str(checkpoint),
            **({"classes": classes} if classes else {}),
            **({"base": base} if base else {}),
        },
        "data": {key: value for key, value in saved["data"].items() if key not in _KEPT_BY_THE_RUN}
        | {"classify": bool(classes), "bos": saved["data"].get("bos", False)},
        "train": {"steps": 1, "compile": False},
        "checkpoint": {"resume": "never"},
        **{name: saved[name] for name in ("dpo", "objective") if name in saved},
    }
    spec = spec_from(table, [*([f"model.name={code}"] if code else []), *overrides])
    if spec.objective and not any(each.startswith("objective.name=") for each in overrides):
        require_trusted(spec.objective.name, checkpoint, "objective.name=FILE.py:NAME")
    if spec.data.valid is None:
        raise UserError(f"{run} has no validation data. Give some: data.valid=FILE.")
    is_own = redacted(spec.model_dump()["data"]["train"]) == saved["data"]["train"]
    share = saved["data"].get("valid") if isinstance(saved["data"].get("valid"), float) else None
    trained_on = TrainedOn(manifest.run["identity"]["data.train"], share, is_own, spec.data.tokenizer is None)
    name, sample = manifest.run.get("reference"), (manifest.run.get("weights") or {}).get("sample")
    reference = StoredReference(History(checkpoint.parent.parent).reference_at(name), saved, sample) if name else None
    return spec, {"step_number": manifest.step, "trained_on": trained_on, "reference": reference}


def spec_for_prediction(
    run: str, overrides: Sequence[str], base: str | None, code: str | None
) -> tuple[Spec, dict[str, str]]:
    """Returns the spec that loads any trained model for `ftrain predict`, and the names of its run's columns."""
    checkpoint = newest_checkpoint(locate(run))
    data = (read_manifest(checkpoint).run if checkpoint else {}).get("spec", {}).get("data", {})
    config = open_weights(run, base, code).config
    table = {
        "out": "unused",
        "model": {"weights": str(checkpoint or run), **({"base": base} if base else {})},
        "data": {"train": RANDOM, "seq_len": data.get("seq_len") or getattr(config, "context", _LONGEST_TEXT)},
        "train": {"steps": 1, "compile": False},
        "eval": {"max_tokens": 128},
        "checkpoint": {"resume": "never"},
    }
    return spec_from(table, [*([f"model.name={code}"] if code else []), *overrides]), data.get("columns", {})
