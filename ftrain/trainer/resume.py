"""Where a run starts: its newest good checkpoint, else another run's to branch from, else its starting weights."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from upath import UPath

from ftrain.checkpoint import storage
from ftrain.checkpoint.excerpts import own_excerpt
from ftrain.checkpoint.frozen import Base, checksum_of
from ftrain.checkpoint.history import History, require_checkpoint
from ftrain.checkpoint.loading import load_into, state_tensors
from ftrain.checkpoint.manifest import NAME, Damaged, is_shard, read_manifest
from ftrain.checkpoint.record import RunRecord
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.files.run_names import RESULTS, home_of
from ftrain.interop.importing import frozen_tensors
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.trainer.identity import changes, require_same_run, weights_mark
from ftrain.trainer.report.console import Report
from ftrain.trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Start:
    """The state that training starts from, and what is known of where it came from."""

    state: State
    base: Base | None
    """Where the frozen weights are stored, or None if there are none."""
    weights: dict[str, Any] | None
    """The fingerprint of the weights that the run began with, from `weights_mark`."""
    run: RunRecord = field(default_factory=RunRecord)
    """The checkpoint's record; empty for a fresh start."""
    is_branch: bool = False
    """Whether the checkpoint is another run's, which `checkpoint.start` names."""


def candidates(job: Job) -> list[int]:
    """Returns the steps of the checkpoints to try to resume from, newest first."""
    history, wanted = History(storage.locate(job.spec.out)), job.spec.checkpoint.resume
    steps = history.steps()
    if wanted == "latest" or _is_under_way(job, history):
        return steps[::-1]
    if wanted == "never":
        return []
    if wanted not in steps:
        there = f"It has steps {', '.join(map(str, steps))}" if steps else "It has none"
        raise UserError(f"checkpoint.resume is {wanted}, but {history.folder} has no such checkpoint. {there}.")
    return [int(wanted)]


def _is_under_way(job: Job, history: History) -> bool:
    """Returns whether this same command has already obeyed checkpoint.resume, and was then stopped before its end.

    Such a run, as after a requeue, continues from its newest checkpoint and does not go back again.
    """
    if (history.folder.parent / RESULTS).exists():
        return False
    for step in reversed(history.committed()):
        try:
            require_same_run(job, run := read_manifest(history.at(step)).run)
        except Damaged:
            continue
        except UserError:
            return False
        went_back = run.get("spec", {}).get("checkpoint", {}).get("resume") == job.spec.checkpoint.resume
        return went_back and not changes(job, run, with_length=True)
    return False


def check_resumable(job: Job) -> bool:
    """Returns whether there is a checkpoint to resume from, and raises if it belongs to another run."""
    for step in candidates(job):
        try:
            require_same_run(job, read_manifest(History(storage.locate(job.spec.out)).at(step)).run)
        except Damaged:
            continue
        return True
    return bool(job.spec.checkpoint.start and branch_point(job, job.spec.checkpoint.start))


def start(job: Job, step: Step, folder: RunFolder | None, report: Report) -> Start:
    """Loads the newest checkpoint that is not damaged, or else branches or makes the first state.

    Damaged and later checkpoints are moved aside by rank 0, which alone has a `folder`.
    """
    history, state, damaged = History(storage.locate(job.spec.out)), None, {}
    for number in job.from_rank_zero(lambda: candidates(job)):
        state = state or step.start(job.spec.seed, step.parameters.blank())
        try:
            found = _loaded(job, state, history.at(number))
        except Damaged as damage:
            if number == job.spec.checkpoint.resume or damage.folder != history.at(number):
                raise
            damaged[number] = damage
        else:
            break
    else:
        job.from_rank_zero(lambda: _require_nothing_lost(history, damaged))
        del state
        found = _branch(job, step, source) if (source := job.spec.checkpoint.start) else _fresh(job, step)
    # All ranks have agreed on each failure, so none is still reading a checkpoint that is moved here.
    for number, each in damaged.items() if folder else ():
        report.say(f"{each.folder} is damaged: {each.cause}. It is now {history.set_aside(number).name}.")
    if found.run:
        how = f"Branching from {job.spec.checkpoint.start}, at step {found.state.step}"
        report.say(f"{how}." if found.is_branch else f"Resuming from {history.at(found.state.step)}.")
    if folder and (moved := folder.supersede(kept := 0 if found.is_branch else found.state.step)):
        report.say(f"What came after step {kept} is now in {moved}.")
    return found


def _fresh(job: Job, step: Step) -> Start:
    return Start(job.first_state(step), _base_of(job), job.from_rank_zero(lambda: weights_mark(job, True)))


def _branch(job: Job, step: Step, source: str) -> Start:
    """Loads another run's checkpoint. What that run keeps in its own folder, such as its best step, stays behind."""
    folder = storage.locate(job.from_rank_zero(lambda: str(branch_point(job, source))))
    found = _loaded(job, step.start(job.spec.seed, step.parameters.blank()), folder, is_branch=True)
    return replace(found, run=found.run | {"best": None}, is_branch=True)


def branch_point(job: Job, source: str) -> UPath:
    """Returns the checkpoint that `checkpoint.start` names, and raises if this job cannot go on from it."""
    folder = require_checkpoint(source)
    if "identity" not in (run := read_manifest(folder).run):
        raise UserError(f"{folder} was written by ft.save, so it has no place in the data. Give a run's checkpoint.")
    if home_of(folder.parent.parent) == storage.locate(job.spec.out):
        raise UserError("checkpoint.start lies in `out`. Choose a new `out`; or to go back, set checkpoint.resume.")
    require_same_run(job, run, folder)
    return folder


def _loaded(job: Job, state: State, folder: UPath, is_branch: bool = False) -> Start:
    manifest = own_excerpt(folder, state_tensors(state))
    job.from_rank_zero(lambda: require_same_run(job, manifest.run, folder if is_branch else None))
    base = _base_now(job, manifest.run)
    state = load_into(folder, manifest, state, frozen_tensors(folder, manifest, base.source if base else None))
    return Start(state, base, manifest.run.get("weights"), manifest.run)


def _require_nothing_lost(history: History, damaged: dict[int, Damaged]) -> None:
    """Raises if starting again would lose work, as it would unless the only damage is an unfinished first save."""
    files = [file for step in damaged for file in storage.children(history.at(step))]
    if len(damaged) > 1 or not all(is_shard(file) or file.name == f".{NAME}.partial" for file in files):
        step, newest = next(iter(damaged.items()))
        raise UserError(
            f"Every checkpoint in {history.folder} is damaged; of step {step}, {newest.cause}. Copy them again, or set "
            'checkpoint.resume = "never" to put them aside and start again.'
        )


def _base_of(job: Job) -> Base | None:
    """Returns where a new run's frozen weights are stored, or None if it has none.

    Those from another run's checkpoint are saved with this run, since that checkpoint may be pruned.
    """
    architecture, pretrained = job.architecture, job.architecture.origin.pretrained
    if not (frozen := [path for path, tensor in job.plan.tensors.items() if tensor.is_frozen]):
        return None
    source, own = pretrained.source if pretrained else None, architecture.base_weights
    taken = [path for path in frozen if source and path in own and path not in architecture.adapter_weights]
    kept = sorted({*frozen} - {*taken})
    return job.from_rank_zero(lambda: Base(source, taken, checksum_of(own, taken), secrets.token_hex(4), kept))


def _base_now(job: Job, run: RunRecord) -> Base | None:
    if not (record := run.get("base")):
        return None
    base, pretrained = Base(**record), job.architecture.origin.pretrained
    return replace(base, source=pretrained.source) if pretrained and pretrained.source else base
