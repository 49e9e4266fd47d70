"""What a run does between steps to see how it is going: validation, samples, and a summary of each epoch."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

from ftrain.core.state import State
from ftrain.data.mixture import Batch
from ftrain.generation import generate
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.trainer.best import BestSoFar
from ftrain.trainer.report.console import Report
from ftrain.trainer.report.meter import Line
from ftrain.trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Validation:
    """The validation passes, text samples and epoch summaries of a run."""

    job: Job
    step: Step
    folder: RunFolder | None
    report: Report
    record: Callable[[Line], None]
    best: BestSoFar
    is_stopped: Callable[[], bool]
    """A function that returns whether the run is to stop. All ranks must call it at the same points."""

    def validate_at_start(self, state: State, is_due: bool, counts: bool) -> None:
        """Validates the starting state if that is due and not yet logged. Otherwise it only compiles the evaluation."""

        def is_missing() -> bool:
            assert self.folder is not None
            return not any(line["step"] == state.step and "valid_loss" in line for line in self.folder.lines())

        if self.job.data.valid is None:
            return
        if is_due and self.job.from_rank_zero(is_missing):
            self.validate(state, counts)
        elif self.step.compiler:
            # Compiles the evaluation now, so that no later step has to wait for that.
            self.step.evaluate(state, next(self.job.valid_batches()))

    def validate(self, state: State, counts: bool = True) -> None:
        """Runs the validation data and the eval hook, and logs their results unless the run is stopped meanwhile.

        Only a validation that `counts` can be the best, or use up patience.
        """
        means = (
            validate(self.step, state, self.job.valid_batches(), self.is_stopped)
            if self.job.data.valid
            else {"count": 0}
        )
        if means is None:
            return
        del means["count"]
        if counts:
            self.best.note(state.step, means.get("loss"))
        means |= self.job.call_hook("eval", state, dict(means))
        if means:
            self.record({"step": state.step, **{f"valid_{name}": x for name, x in means.items()}})
            self.report.validation(state.step, means)

    def sample(self, state: State) -> None:
        """Generates, prints and records a continuation of each of eval.prompts."""
        spec = self.job.spec
        for prompt in spec.eval.prompts:
            prompting = self.job.prompting
            ids, heat = prompting.encode(prompt), spec.eval.temperature
            tokens = generate(
                self.step, state, ids, spec.eval.max_tokens, temperature=heat, seed=spec.seed, stop=prompting.stop
            )
            text = "".join(prompting.spell(ids, takewhile(lambda _: not self.is_stopped(), tokens)))
            if self.is_stopped():
                return
            self.report.say(f"step {state.step}/{self.job.steps}  {prompt}{' -> ' * prompting.chat}{text}")
            if self.folder:
                self.folder.record_sample({"step": state.step, "prompt": prompt, "text": text})

    def sum_up_epoch(self, step: int, epoch: int) -> None:
        if self.folder:
            pace = self.job.pace
            steps = self.folder.last_steps(step - pace.steps(pace.rows_at(step) - self.job.data.train.count + 1) + 1)
            loss = fmean([line["loss"] for line in steps if line["loss"] is not None] or [float("nan")])
            seconds = sum(line["step_seconds"] for line in steps)
            self.report.say(f"epoch {epoch} ended at step {step}: mean loss {loss:.4f}, {seconds:,.1f} s")


def validate(
    step: Step, state: State, batches: Iterable[Batch], is_stopped: Callable[[], bool] = lambda: False
) -> dict[str, float] | None:
    """Returns the mean of each scalar metric over `batches`, and the total "count"; or None if it was stopped."""
    totals: Counter[str] = Counter()
    for batch in batches:
        totals.update({name: float(total) for name, total in step.evaluate(state, batch).items() if total.ndim == 0})
        if is_stopped():
            return None
    return {name: total if name == "count" else total / (totals["count"] or math.nan) for name, total in totals.items()}
