"""Checks that a spec describes the same run as a checkpoint, and lists the settings that have changed."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from upath import UPath

from ftrain.checkpoint.frozen import sample_of
from ftrain.checkpoint.history import newest_checkpoint
from ftrain.checkpoint.record import RunRecord
from ftrain.checkpoint.storage import locate
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.redaction import redacted
from ftrain.files.run_names import home_of
from ftrain.interop.pretrained import config_from
from ftrain.models import Transformer
from ftrain.spec.job import Job
from ftrain.spec.moving import as_moved
from ftrain.spec.schema import BATCH_SIZES, RUN_LENGTHS

_TOLD_BY_CONTENT = ("data.train", "data.tokenizer", "train.trainable", "optimizer.momentum")
_TRAINING = (
    "optimizer.*",
    "dpo.*",
    "objective.settings",
    *(f"train.{key}" for key in BATCH_SIZES),
    "train.precision",
    "train.overfit",
)
_LENGTH = tuple(f"train.{key}" for key in RUN_LENGTHS)


def require_same_run(job: Job, run: RunRecord, branch: UPath | None = None) -> None:
    """Raises if the checkpoint whose record is `run` belongs to another run than `job`.

    `branch` is that checkpoint's folder, if it is the one that `checkpoint.start` names.
    """
    start, before = redacted(job.spec.checkpoint.start), run.get("spec", {}).get("checkpoint", {}).get("start")
    if start and not branch and start != before:
        raise _another_run(job, f"checkpoint.start was {before or 'not set'}", None)
    home = str(home_of(branch.parent.parent)) if branch else job.spec.out
    saved, began_with = as_moved(run, home).get("identity", {}), run.get("weights") or {}
    if "model" in run and isinstance(config := config_from(run["model"]), Transformer):
        # A setting that is newer than the run had its default.
        saved |= _as_stored({f"model.{key}": value for key, value in asdict(config).items()})
    mark = weights_mark(job) if began_with else None
    is_same_place = saved.get("model.weights") == redacted(job.spec.model.weights)
    if mark and mark["sample"] != began_with["sample"] and is_same_place and mark["at"] == began_with["at"]:
        raise _another_run(job, f"other weights now lie at model.weights, {job.spec.model.weights}", branch)
    # The weights' path may change if a checksum of their values identifies them.
    if ((run.get("base") or {}).get("taken") and job.spec.model.weights) or (mark and mark == began_with):
        del saved["model.weights"]
    for key, now in _as_stored(job.identity).items():
        if saved.get(key, now) != now:
            change = "differs" if key in _TOLD_BY_CONTENT else f"was {saved[key]!r}, and is now {now!r}"
            raise _another_run(job, f"{key} {change}", branch)


def weights_mark(job: Job, may_fetch: bool = False) -> dict[str, Any] | None:
    """Returns a fingerprint of the starting weights, or None if they are not at hand.

    If they come from another run, it also names that run's newest checkpoint, which changes as that run goes on.
    """
    source, origin = job.spec.model.weights, job.architecture.origin
    if not source or not origin.has_its_weights or not (may_fetch or "://" in source or Path(source).exists()):
        return None
    checkpoint, weights = newest_checkpoint(locate(source)), job.architecture.weights
    return {"sample": sample_of(weights), "at": checkpoint and checkpoint.name} if weights else None


def changes(job: Job, run: RunRecord, with_length: bool = False) -> list[str]:
    """Describes each training setting that differs from the checkpoint's, among those that a resume may change.

    With `with_length`, the run's length is compared too.
    """
    before, now = (
        _settings(as_moved(run, job.spec.out).get("spec", {})),
        _settings(_as_stored(job.spec.model_dump(exclude_none=True))),
    )
    keys = [key for key in before | now if tree.matches(key, _TRAINING + _LENGTH * with_length)]
    # The path to an optimizer's code may change. `require_same_run` checks that it is the same optimizer.
    differing = [key for key in keys if before.get(key) != now.get(key) and key != "optimizer.name"]
    return [f"{key} from {before.get(key, 'unset')} to {now.get(key, 'unset')}" for key in differing]


def _settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: keys for name, keys in spec.items() if isinstance(keys, dict)}
    found = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    return found | {"optimizer.no_decay": sorted(found.get("optimizer.no_decay", ()))}


def _as_stored(value: Any) -> Any:
    return redacted(json.loads(json.dumps(value, default=str)))


def _another_run(job: Job, cause: str, branch: UPath | None) -> UserError:
    if branch:
        return UserError(f"This run cannot go on from {branch}: {cause}. For its weights alone, use model.weights.")
    return UserError(
        f"{job.spec.out} holds another run: {cause}. Choose another `out`, or "
        'set checkpoint.resume = "never" to put that run aside.'
    )
