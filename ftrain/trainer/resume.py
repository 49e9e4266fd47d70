"""Where a run starts: its newest good checkpoint, else its starting weights."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ftrain.checkpoint.history import History
from ftrain.checkpoint.loading import load_into
from ftrain.checkpoint.manifest import Damaged, Manifest, read_manifest
from ftrain.checkpoint.pretrained import describe
from ftrain.checkpoint.reading import fill
from ftrain.checkpoint.storage import locate
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.runtime.step import Step
from ftrain.trainer.job import Job
from ftrain.trainer.launch_environment import restart_count
from ftrain.trainer.report import Report
from ftrain.trainer.run_folder import RunFolder

Result = TypeVar("Result")

_TOLD_BY_CONTENT = ("data.train", "data.tokenizer", "train.trainable", "optimizer.momentum")


def run_record(job: Job, rows: int, tokens: int) -> dict[str, Any]:
    """What a checkpoint holds beside the state. `rows` is the place in the data."""
    architecture, tokenizer = job.architecture, job.architecture.tokenizer
    hints = {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
    hints = {
        name: id
        for name, id in hints.items()
        if job.tokenizer_name and id is not None and id < architecture.config.vocab
    }
    hints |= architecture.pretrained.hints if architecture.pretrained else {}
    hints["max_position_embeddings"] = max(job.spec.data.seq_len, hints.get("max_position_embeddings") or 0)
    return {
        "spec": job.spec.model_dump(exclude_none=True),
        "identity": job.identity,
        "model": describe(architecture.config),
        "tokenizer": job.tokenizer_name,
        "hints": hints,
        "rows": rows,
        "tokens": tokens,
    }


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


def start(job: Job, step: Step, folder: RunFolder | None, report: Report) -> tuple[State, dict[str, Any]]:
    """The state, and its `run_record`. Rank 0 has the `folder`, and alone moves anything in it."""
    history = History(locate(job.spec.out))
    state = None
    for number in from_rank_zero(job, lambda: candidates(job)):
        try:
            manifest = read_manifest(history.at(number))
            _require_same_run(job, manifest)
            state = state or step.init(job.spec.seed, step.blank_params())
            state, record = load_into(history.at(number), state), manifest.run
        except Damaged as damage:
            if number == job.spec.checkpoint.resume:
                raise
            # No rank may still be looking at it when it moves.
            if job.plan.mesh.size > 1:
                dist.barrier()
            if folder:
                report.say(f"{damage.folder} is damaged: {damage.cause}. It is now {history.set_aside(number).name}.")
        else:
            report.say(f"Resuming from {history.at(number)}.")
            break
    else:
        del state
        state, record = _fresh(job, step), run_record(job, 0, 0)
    if folder and (moved := folder.supersede(state.step)):
        report.say(f"The checkpoints after step {state.step} are now in {moved}.")
    return state, record


def from_rank_zero(job: Job, work: Callable[[], Result]) -> Result:
    """What `work` gives on rank 0, on every rank; likewise if it finds the user's input wrong."""
    if job.plan.mesh.size == 1:
        return work()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [work()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def _fresh(job: Job, step: Step) -> State:
    if (weights := job.architecture.weights()) is None:
        return step.init(job.spec.seed)
    params = step.blank_params()
    fill(tree.flatten(params), weights)
    return step.init(job.spec.seed, params)


def _require_same_run(job: Job, manifest: Manifest) -> None:
    saved = manifest.run.get("identity", {})
    for key, now in json.loads(json.dumps(job.identity)).items():
        if saved.get(key, now) != now:
            change = "differs" if key in _TOLD_BY_CONTENT else f"was {saved[key]!r}, and is now {now!r}"
            raise UserError(
                f"{job.spec.out} holds another run: {key} {change}. Choose another `out`, or "
                'set checkpoint.resume = "never" to put that run aside.'
            )
