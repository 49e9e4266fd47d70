"""Where a run starts: its newest good checkpoint, else its starting weights."""

import json
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from ftrain.checkpoint.frozen import Base
from ftrain.checkpoint.history import History
from ftrain.checkpoint.importing import frozen_tensors
from ftrain.checkpoint.loading import load_into
from ftrain.checkpoint.manifest import Damaged, Manifest, read_manifest
from ftrain.checkpoint.reading import fill
from ftrain.checkpoint.storage import locate
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.runtime.step import Step
from ftrain.trainer.checkpoints import base_of
from ftrain.trainer.job import Job
from ftrain.trainer.launch_environment import restart_count
from ftrain.trainer.report import Report
from ftrain.trainer.run_folder import RunFolder

_TOLD_BY_CONTENT = ("data.train", "data.tokenizer", "train.trainable", "optimizer.momentum")


@dataclass(frozen=True)
class Start:
    state: State
    base: Base | None
    rows: int = 0
    """The place in the data."""
    tokens: int = 0


def candidates(job: Job) -> list[int]:
    """The steps to try to resume from, best first."""
    history, wanted = History(locate(job.spec.out)), job.spec.checkpoint.resume
    steps = history.steps()
    # A restart carries on the attempt that died, which has already put aside what it was told to.
    if wanted == "latest" or (restart_count() and (wanted == "never" or wanted < max(steps, default=0))):
        return steps[::-1]
    if wanted == "never":
        return []
    if wanted not in steps:
        there = f"It has steps {', '.join(map(str, steps))}" if steps else "It has none"
        raise UserError(f"checkpoint.resume is {wanted}, but {history.folder} has no such checkpoint. {there}.")
    return [int(wanted)]


def check_resumable(job: Job) -> bool:
    """Whether there is a checkpoint to try; one of another run is refused."""
    for step in candidates(job):
        try:
            _require_same_run(job, read_manifest(History(locate(job.spec.out)).at(step)))
        except Damaged:
            continue
        return True
    return False


def start(job: Job, step: Step, folder: RunFolder | None, report: Report) -> Start:
    """Rank 0 has the `folder`, and alone moves anything in it."""
    history = History(locate(job.spec.out))
    state = None
    for number in job.from_rank_zero(lambda: candidates(job)):
        try:
            manifest = read_manifest(history.at(number))
            _require_same_run(job, manifest)
            state = state or step.start(job.spec.seed, step.parameters.blank())
            base = _base_now(job, manifest)
            state = load_into(
                history.at(number), state, frozen_tensors(history.at(number), manifest, base.source if base else None)
            )
            found = Start(state, base, manifest.run["rows"], manifest.run["tokens"])
        except Damaged as damage:
            if number == job.spec.checkpoint.resume or damage.folder != history.at(number):
                raise
            # No rank may still be looking at it when it moves. On a GPU, torch's barrier would warn.
            if job.plan.mesh.size > 1:
                dist.all_reduce(torch.zeros(1))
            if folder:
                report.say(f"{damage.folder} is damaged: {damage.cause}. It is now {history.set_aside(number).name}.")
        else:
            report.say(f"Resuming from {history.at(number)}.")
            break
    else:
        del state
        found = Start(fresh_state(job, step), base_of(job))
    if folder and (moved := folder.supersede(found.state.step)):
        report.say(f"The checkpoints after step {found.state.step} are now in {moved}.")
    return found


def fresh_state(job: Job, step: Step) -> State:
    weights = job.architecture.weights
    params = step.parameters.seeded(step.parameters.blank(), job.spec.seed, but=weights)
    if weights:
        fill({path: x for path, x in tree.flatten(params).items() if path in weights}, weights)
    return step.start(job.spec.seed, params)


def _base_now(job: Job, manifest: Manifest) -> Base | None:
    if not manifest.run.get("base"):
        return None
    base, pretrained = Base(**manifest.run["base"]), job.architecture.origin.pretrained
    return replace(base, source=pretrained.source) if pretrained and pretrained.source else base


def _require_same_run(job: Job, manifest: Manifest) -> None:
    saved = dict(manifest.run.get("identity", {}))
    if (manifest.run.get("base") or {}).get("taken") and job.spec.model.weights:
        # They may have moved, since their checksum tells them.
        del saved["model.weights"]
    for key, now in json.loads(json.dumps(job.identity)).items():
        if saved.get(key, now) != now:
            change = "differs" if key in _TOLD_BY_CONTENT else f"was {saved[key]!r}, and is now {now!r}"
            raise UserError(
                f"{job.spec.out} holds another run: {key} {change}. Choose another `out`, or "
                'set checkpoint.resume = "never" to put that run aside.'
            )
