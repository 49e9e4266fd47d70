"""One rank's run: steps, checkpoints and a clean stop."""

import gc
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

import torch

from ftrain.checkpoint.storage import locate
from ftrain.core.errors import Diverged, RunError, UserError
from ftrain.data.mixture import Batch, real_tokens
from ftrain.files.run_names import RESULTS
from ftrain.launch.signals import StopRequest
from ftrain.runtime.hosts import hosts
from ftrain.runtime.step import Step
from ftrain.runtime.taps import FirstNonFinite
from ftrain.spec.job import Job
from ftrain.spec.loading import dump_spec
from ftrain.trainer import resume
from ftrain.trainer.checkpoints import Checkpoints
from ftrain.trainer.identity import changes
from ftrain.trainer.lock import hold
from ftrain.trainer.memory_check import check_fit
from ftrain.trainer.ownership import require_own
from ftrain.trainer.reference_pass import complete_reference
from ftrain.trainer.report.console import Report
from ftrain.trainer.report.curves import plot
from ftrain.trainer.report.meter import Line, Meter
from ftrain.trainer.report.profiling import check_profile, profiling
from ftrain.trainer.report.summaries import ending, final_facts, introduction
from ftrain.trainer.report.trackers import Track, check_trackers, tracking
from ftrain.trainer.run_folder import RunFolder
from ftrain.trainer.stopping import Stopping
from ftrain.trainer.validation import Validation

# How long a failed rank waits for the others, which may be stuck waiting for it in a user's collective.
_PATIENCE_SECONDS = 60.0

Result = TypeVar("Result")


def train(job: Job, stop: StopRequest) -> None:
    """Trains on this rank until the run ends or is asked to stop, resuming from a checkpoint if there is one."""
    spec, out = job.spec, locate(job.spec.out)
    check_profile(spec.profile, job.plan, spec.out)
    check_trackers(spec)
    # Imported objects are never freed, so garbage collections during the run need not scan them.
    gc.freeze()
    step = job.make_step()
    rank, meter = step.world.rank, Meter(job.plan, check_fit(job, step).flops / job.batch, spec.log.peak_tflops)
    report = Report(job.steps, spec.log.every, quiet=rank > 0)
    with ExitStack() as stack:
        folders: list[RunFolder] = []
        job.from_rank_zero(lambda: require_own(out))
        job.from_rank_zero(lambda: folders.append(RunFolder(out, stack.enter_context(hold(out)))))
        stack.enter_context(report.live())
        start = resume.start(job, step, folder := next(iter(folders), None), report)
        if (resumed := job.resumed(start.state.step, start.run)) is not job:
            # A schedule over steps does not depend on the pace.
            job, step = resumed, step if spec.train.steps else resumed.make_step()
            report.steps = job.steps
        loop = _Loop(job, step, start, folder, report, meter, stop)
        del start
        try:
            loop.run(stack)
        except Exception as error:
            # A save that is under way can still finish, unless it needs ranks that may be gone.
            with suppress(RunError):
                loop.checkpoints.wait(block=job.plan.mesh.size == 1)
            error.add_note(f"This was rank {rank}, in step {loop.current}.")
            if "Timed out" in str(error):
                raise RunError(
                    f"Rank {rank} waited {spec.train.timeout:g} s for another in step {loop.current}. "
                    "A rank is stuck or cut off; if it is only slow, raise train.timeout."
                ) from error
            raise


class _Loop:
    """The training loop of one rank, with the state that it carries from step to step."""

    def __init__(
        self,
        job: Job,
        step: Step,
        start: resume.Start,
        folder: RunFolder | None,
        report: Report,
        meter: Meter,
        stop: StopRequest,
    ) -> None:
        self.job, self.step, self.folder, self.report, self.meter, self.stop = job, step, folder, report, meter, stop
        for line in introduction(job):
            report.say(line)
        self.state, self.tokens = start.state, start.run.get("tokens", 0)
        self.first = self.current = self.state.step
        self.changes = ", ".join(changes(job, start.run)) if start.run else ""
        self.checkpoints = Checkpoints(job, start, folder)
        self.best = self.checkpoints.best
        self.failures = hosts(job.plan.mesh.size > 1, "failures")
        self.failures.timeout = step.world.timeout
        self.stopper = Stopping(stop, meter)
        self.validation = Validation(job, step, folder, report, self._record, self.best, self.stopper.ask)
        self.trackers: list[Track] = []
        self.reader = ThreadPoolExecutor(1, "batches")
        self.cut_short, self.skips = False, 0

    def run(self, stack: ExitStack) -> None:
        job, spec, first, out = self.job, self.job.spec, self.first, locate(self.job.spec.out)
        if self._is_over and not self.checkpoints.saved:
            raise UserError(
                f"checkpoint.start is at step {first}, and this run ends at step {job.last_step}. Its length counts "
                "the steps before the branch too, so make it longer."
            )
        if self._is_over and job.from_rank_zero((out / RESULTS).exists):
            if self.changes:
                raise UserError(
                    f"{spec.out} has ended at step {first}, so changing {self.changes} would do nothing. Choose "
                    'another `out`, make the run longer, or set checkpoint.resume = "never" to start again.'
                )
            more = "A larger eval.patience" if self.best.is_out_of_patience else "A longer run"
            self.report.say(f"Nothing to do: the run is at step {first}. {more} would carry on from there.")
            return
        if self.changes:
            self.report.say(f"From here on, this changes: {self.changes}.")
        if self.folder:
            self.folder.begin(dump_spec(spec), first)
        job.from_rank_zero(lambda: self.trackers.extend(stack.enter_context(tracking(spec, out, first))))
        if self.step.compiler and first < job.last_step:
            self.report.say("Compiling, once for each distinct piece. Later runs find this in torch's cache.")
            self.report.busy("compiling")
            self.stop.then = _stop_compiling
        if name := self.checkpoints.reference:
            mark = self.checkpoints.weights
            complete_reference(job, self.step, self.state, name, mark, self.report, self.stopper.ask)
        self.next_batch: Future[Batch] = self.reader.submit(job.train_batch, first)
        if not self.stopper.is_agreed:
            self.validation.validate_at_start(
                self.state, first == 0 or self._is_due(spec.eval.every), self._validation_counts
            )
        with profiling(spec.profile, job.plan, self.step.world.rank, out, first, self.report.say) as follow:
            self.meter.restart()
            while not self._is_over and not self.stopper.is_agreed:
                self._train_step()
                follow(self.state.step)
                self._between_steps()
        self._read_meter(drain=True)
        if self.stopper.is_agreed and (self.state.step == first or self.cut_short):
            # A first step that was stopped while compiling may have run partly eagerly, unlike an uninterrupted run's.
            self.report.say(f"Stopped while starting, with nothing new to save. The run is at step {first}.")
            return
        self._save(background=False)
        self._finish()

    def _train_step(self) -> None:
        job, started, self.current = self.job, time.perf_counter(), self.state.step + 1
        # With several ranks this is not guarded, since sharing a failure would synchronize them in every step.
        self.batch = self.next_batch.result() if job.plan.mesh.size > 1 else self._guarded(self.next_batch.result)
        self.next_batch, waited = self.reader.submit(job.train_batch, self.current), time.perf_counter() - started
        self.state = self.step(self.state, self.batch)
        self.stop.then = lambda: None
        rows = job.pace.batch_at(self.state.step - 1)
        self.tokens += (tokens := real_tokens(self.batch))
        facts = {"step": self.state.step, "tokens": self.tokens, "epoch": self.rows / job.data.train.count}
        hook = partial(job.call_hook, "step", self.state, dict(facts))
        added, failure = self.failures.attempt(hook, _PATIENCE_SECONDS) if "step" in job.hooks else ({}, None)
        self.meter.add(self.state.metrics, facts | (added or {}) | {"data_wait_seconds": waited}, tokens, rows)
        self.stopper.after_step(time.perf_counter() - started)
        self._save_and_raise(failure)
        self.cut_short = self.stopper.is_agreed and self.step.compiler is not None and self.state.step == self.first + 1
        self._read_meter()

    def _between_steps(self) -> None:
        spec = self.job.spec
        if self._is_due(spec.eval.every) and not self.stopper.is_agreed:
            self._read_meter(drain=True)
            with self.meter.paused():
                self._guarded(partial(self.validation.validate, self.state, self._validation_counts))
                self._guarded(partial(self.validation.sample, self.state))
        is_due, is_best = (
            self._is_due(spec.checkpoint.every),
            spec.checkpoint.best and self.best.step == self.state.step,
        )
        if (is_due or is_best) and not self._is_over and not self.stopper.is_agreed:
            self._read_meter(drain=True)
            self._save(background=True, only_best=not is_due)
        if self._ends_epoch() and (spec.train.epochs or "epoch" in (spec.checkpoint.every, spec.eval.every)):
            self._read_meter(drain=True)
            self.validation.sum_up_epoch(self.state.step, self.rows // self.job.data.train.count)
        self.checkpoints.wait(block=False)
        if self.folder:
            self.folder.hold.check(looks=False)

    def _guarded(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which must leave the state intact. If it fails on any rank, saves the run and then raises."""
        result, failure = self.failures.attempt(work, _PATIENCE_SECONDS)
        self._save_and_raise(failure)
        return result

    def _save_and_raise(self, failure: Exception | None) -> None:
        if failure:
            self._read_meter(drain=True)
            self.checkpoints.save(self.state, self.rows, self.tokens, background=False, is_sound=False)
            self.report.say(f"The run has failed, and is saved at step {self.state.step}.")
            raise failure

    def _read_meter(self, drain: bool = False) -> None:
        for line in self.meter.lines(drain):
            self.skips = int(line.pop("skipped_in_a_row"))
            self._record(line)
            self.report.step(line, first=line["step"] == self.first + 1)
        if self.skips >= self.job.spec.train.max_skips:
            if not drain:
                return self._read_meter(drain=True)
            if not self.checkpoints.saved or self.state.step - self.skips > self.checkpoints.saved:
                self._save(background=False)
            self.checkpoints.wait()
            means, _ = self.step.value_and_grad(self.state, self.batch, watch := FirstNonFinite(self.job.plan))
            raise Diverged(
                f"The gradient was not finite in {self.skips} steps in a row, first in "
                f"{watch.culprit(bool(means['loss'].isfinite()))}. None of them changed the weights, which are saved "
                f"in {self.checkpoints.history.at(self.checkpoints.saved)}. Lower optimizer.lr or use a wider "
                "precision, perhaps with checkpoint.resume set to an earlier step."
            )

    def _record(self, line: Line) -> None:
        if self.folder:
            self.folder.record(line)
        for track in self.trackers:
            track(line)

    @property
    def rows(self) -> int:
        """The run's position in the data."""
        return self.job.pace.rows_at(self.state.step)

    @property
    def _is_over(self) -> bool:
        return self.state.step >= self.job.last_step or self.best.is_out_of_patience

    @property
    def _validation_counts(self) -> bool:
        """False at a `train.stop_at` off the schedule, where the straight run would not validate."""
        return self.state.step == self.job.steps or self._is_on_schedule(self.job.spec.eval.every)

    def _is_due(self, every: int | str) -> bool:
        return self.state.step == self.job.last_step or self._is_on_schedule(every)

    def _is_on_schedule(self, every: int | str) -> bool:
        return self._ends_epoch() if isinstance(every, str) else every > 0 and self.state.step % every == 0

    def _ends_epoch(self) -> bool:
        return self.rows % self.job.data.train.count < self.job.pace.batch_at(max(0, self.state.step - 1))

    def _save(self, background: bool, only_best: bool = False) -> None:
        # The checkpoint hook must see a complete checkpoint, so with one the save is not in the background.
        is_new, hooked = self.state.step > self.checkpoints.saved, "checkpoint" in self.job.hooks and not only_best
        self.checkpoints.save(self.state, self.rows, self.tokens, background and not hooked, not self.skips, only_best)
        if is_new and hooked:
            self.job.call_hook("checkpoint", self.state, {"path": str(self.checkpoints.history.at(self.state.step))})

    def _finish(self) -> None:
        job, step = self.job, self.state.step
        if self.stopper.is_agreed:
            self.report.say(f"Stopped at step {step}, which is saved. The same command carries on from there.")
            return
        if self.folder:
            self.folder.finish(final_facts(job, self.step, self.state, self.tokens, self.best.record))
            lines = list(self.folder.lines())
            losses = [(line["step"], line["loss"]) for line in lines if line.get("loss") is not None]
            for row in plot({"*": losses}, "steps"):
                self.report.say(row)
            first = next((line.get("valid_loss") for line in lines if line["step"] == 0), None)
            if first is not None and self.best.record and first < self.best.record["loss"]:
                self.report.say(f"No checkpoint has a validation loss as low as the starting weights' {first:.4f}.")
        self.report.say(ending(job, step, self.best))


def _stop_compiling() -> None:
    torch.compiler.set_stance("force_eager")
