"""One rank's run: steps, validation, checkpoints and a clean stop."""

import gc
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from math import prod

import torch
import torch.distributed as dist

from ftrain.checkpoint.history import History
from ftrain.checkpoint.saving import Saver
from ftrain.checkpoint.storage import locate
from ftrain.compiler.mesh import AXES
from ftrain.core.errors import RunError
from ftrain.runtime.runner import choose_backend
from ftrain.runtime.step import Step
from ftrain.runtime.world import World, join
from ftrain.trainer import lock, resume
from ftrain.trainer.job import Job
from ftrain.trainer.report import Report
from ftrain.trainer.run_folder import RESULTS, RunFolder
from ftrain.trainer.signals import StopRequest
from ftrain.trainer.spec_file import dump_spec

# Ranks compare notes about this often, since doing it at each step would slow a small model.
_AGREE_SECONDS = 0.25


def train(job: Job, stop: StopRequest) -> None:
    spec, out = job.spec, locate(job.spec.out)
    # What has been imported lives for good, and collections during the run need not walk it.
    gc.freeze()
    world = join(job.plan.mesh, job.plan.device, spec.train.timeout)
    report = Report(job.steps, spec.log.every, quiet=world.rank > 0)
    with ExitStack() as stack:
        checks: list[Callable[[], None]] = [lambda: None]
        resume.from_rank_zero(job, lambda: checks.append(stack.enter_context(lock.hold(out))))
        stack.enter_context(report.live())
        loop = _Loop(job, world, RunFolder(out) if world.rank == 0 else None, report, stop, checks[-1])
        try:
            loop.run()
        except Exception as error:
            error.add_note(f"This was rank {world.rank}, in step {loop.current}.")
            if "Timed out" in str(error):
                raise RunError(
                    f"Rank {world.rank} waited {spec.train.timeout:g} s for another in step {loop.current}. "
                    "A rank is stuck or cut off; if it is only slow, raise train.timeout."
                ) from error
            raise


class _Loop:
    def __init__(
        self,
        job: Job,
        world: World,
        folder: RunFolder | None,
        report: Report,
        stop: StopRequest,
        check_lock: Callable[[], None],
    ) -> None:
        self.job, self.world, self.folder = job, world, folder
        self.report, self.stop, self.check_lock = report, stop, check_lock
        self.backend = resume.from_rank_zero(job, lambda: choose_backend(job.spec.train.compile, job.plan.device))
        self.step = Step(job.plan, job.optimizer, world, self.backend, donate=True)
        self.history, self.saver = History(locate(job.spec.out)), Saver()
        parameters = sum(tensor.param.numel for tensor in job.plan.tensors.values())
        report.say(
            f"Training {parameters:,} parameters on {job.plan.device} ({job.plan.mesh}) in {job.plan.precision.name}: "
            f"{job.steps:,} steps of {job.batch:,} x {job.spec.data.seq_len:,} tokens."
        )
        self.state, record = resume.start(job, self.step, folder, report)
        self.rows, self.tokens, self.saved = record["rows"], record["tokens"], self.state.step
        self.current = self.state.step
        self.stopping, self.cut_short, self.memory, self.next_agreement = False, False, 0.0, 0

    def run(self) -> None:
        job, spec, first = self.job, self.job.spec, self.state.step
        if first >= job.last_step and resume.from_rank_zero(job, (locate(spec.out) / RESULTS).exists):
            self.report.say(f"Nothing to do: the run is at step {first}. A longer run would carry on from there.")
            return
        if self.folder:
            self.folder.begin(dump_spec(spec), first)
        if self.backend and first < job.last_step:
            self.report.say("Compiling, once for each distinct piece. Later runs find this in torch's cache.")
            self.report.busy("compiling")
            self.stop.then = _stop_compiling
        self._validate_at_start()
        clock = time.perf_counter()
        while self.state.step < job.last_step and not self.stopping:
            clock = self._train_step(clock, first)
            if self._is_due(spec.eval.every) and job.valid_rows and not self.stopping:
                started = time.perf_counter()
                self._validate()
                clock += time.perf_counter() - started
            if self._is_due(spec.checkpoint.every) and self.state.step < job.last_step and not self.stopping:
                self._save(background=True)
            self.saver.wait(block=False)
        if self.stopping and (self.state.step == first or self.cut_short):
            # That step may have run half eagerly, which a straight run's does not.
            self.report.say(f"Stopped while starting, with nothing new to save. The run is at step {first}.")
            return
        self._save(background=False)
        self._finish()

    def _train_step(self, clock: float, first: int) -> float:
        self.current = self.state.step + 1
        self.state = self.step(self.state, self.job.train_batch(self.rows))
        metrics = dict(zip(self.state.metrics, torch.stack(list(self.state.metrics.values())).tolist(), strict=True))
        self.stop.then = lambda: None
        self.rows += self.job.batch
        self.tokens += (tokens := self.job.batch * self.job.spec.data.seq_len)
        if self.state.step >= self.next_agreement:
            self._agree(time.perf_counter() - clock)
        self.cut_short = self.stopping and self.backend is not None and self.state.step == first + 1
        now = time.perf_counter()
        line: dict[str, float] = {
            "step": self.state.step,
            **{name: metrics[name] for name in ("loss", "grad_norm", "lr", "loss_scale") if name in metrics},
            "skipped": int(metrics["skipped"]),
            "tokens": self.tokens,
            "step_seconds": now - clock,
            "tokens_per_second": tokens / (now - clock),
            "memory_gib": self.memory,
        }
        if self.folder:
            self.folder.record(line)
        self.report.step(line, first=self.state.step == first + 1)
        if metrics["skipped_in_a_row"] >= self.job.spec.train.max_skips:
            self._save(background=False)
            raise RunError(
                f"The gradient was not finite in {metrics['skipped_in_a_row']:.0f} steps in a row, so none of them "
                f"changed the weights, which are saved in {self.history.at(self.state.step)}. Lower optimizer.lr or "
                "use a wider precision, perhaps with checkpoint.resume set to an earlier step."
            )
        return now

    def _agree(self, step_seconds: float) -> None:
        """All ranks learn whether any was told to stop, the most memory that any has used, and when to ask again."""
        notes = torch.tensor([bool(self.stop), _peak_memory(self.world) / 2**30, step_seconds])
        if self.world.mesh.size > 1:
            dist.all_reduce(notes, dist.ReduceOp.MAX)
        stopping, self.memory, slowest = notes.tolist()
        self.stopping = bool(stopping)
        self.next_agreement = self.state.step + (int(_AGREE_SECONDS / slowest) if self.world.mesh.size > 1 else 0)

    def _is_due(self, every: int) -> bool:
        return self.state.step == self.job.last_step or (every > 0 and self.state.step % every == 0)

    def _validate_at_start(self) -> None:
        def is_missing() -> bool:
            assert self.folder is not None
            return not any(line["step"] == self.state.step and "valid_loss" in line for line in self.folder.lines())

        if self.job.valid_rows is None:
            return
        if (self.state.step == 0 or self._is_due(self.job.spec.eval.every)) and resume.from_rank_zero(
            self.job, is_missing
        ):
            self._validate()
        elif self.backend:
            # So that no later step has to wait for it to compile.
            self.step.evaluate(self.state, next(self.job.valid_batches()))

    def _validate(self) -> None:
        total = count = 0.0
        for batch in self.job.valid_batches():
            sums = self.step.evaluate(self.state, batch)
            total, count = total + float(sums["loss"]), count + float(sums["count"])
            self._agree(_AGREE_SECONDS)
            if self.stopping:
                return
        if self.folder:
            self.folder.record({"step": self.state.step, "valid_loss": total / count})
        self.report.validation(self.state.step, total / count)

    def _save(self, background: bool) -> None:
        step = self.state.step

        def before_commit() -> None:
            assert self.folder is not None
            self.check_lock()
            self.folder.flush()

        if step > self.saved:
            self.saver.save(
                self.state,
                self.history.at(step),
                resume.run_record(self.job, self.rows, self.tokens),
                background=background,
                before_commit=before_commit,
                after_commit=lambda: self.history.prune(step, self.job.spec.checkpoint.keep),
            )
            self.saved = step
        self.saver.wait(block=not background)

    def _finish(self) -> None:
        job, step = self.job, self.state.step
        if self.stopping:
            self.report.say(f"Stopped at step {step}, which is saved. The same command carries on from there.")
            return
        formed = {axis: self.world.group(axis).size if job.plan.mesh[axis] > 1 else 1 for axis in AXES if axis != "pp"}
        formed["pp"] = (dist.get_world_size() if dist.is_initialized() else 1) // prod(formed.values())
        if self.folder:
            skipped = int(self.state.metrics["skipped"])
            facts = {
                "steps": step,
                "tokens": self.tokens,
                "skipped": skipped,
                "mesh": formed,
                "device": job.plan.device,
            }
            self.folder.finish(facts | {"precision": job.plan.precision.name, "compiled": bool(self.backend)})
        self.report.say(f"{'Done' if step >= job.steps else 'Stopped'} at step {step}. The run is in {job.spec.out}.")


def _stop_compiling() -> None:
    torch.compiler.set_stance("force_eager")


def _peak_memory(world: World) -> int:
    if world.device.type != "cpu":
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
