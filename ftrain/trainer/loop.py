"""One rank's run: steps, validation, checkpoints and a clean stop."""

import gc
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import takewhile
from math import prod
from statistics import fmean

import torch
import torch.distributed as dist

from ftrain.checkpoint.storage import locate
from ftrain.compiler.mesh import AXES
from ftrain.core.errors import RunError
from ftrain.data.mixture import Batch, real_tokens
from ftrain.runtime.generation import generate
from ftrain.runtime.step import Step
from ftrain.runtime.world import World, from_rank_zero
from ftrain.trainer import lock, resume
from ftrain.trainer.checkpoints import Checkpoints
from ftrain.trainer.evaluation import validate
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
    step = job.make_step()
    world = step.world
    report = Report(job.steps, spec.log.every, quiet=world.rank > 0)
    with ExitStack() as stack:
        checks: list[Callable[[], None]] = [lambda: None]
        from_rank_zero(world.mesh, lambda: checks.append(stack.enter_context(lock.hold(out))))
        stack.enter_context(report.live())
        loop = _Loop(job, step, RunFolder(out) if world.rank == 0 else None, report, stop, checks[-1])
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
        step: Step,
        folder: RunFolder | None,
        report: Report,
        stop: StopRequest,
        check_lock: Callable[[], None],
    ) -> None:
        self.job, self.step, self.world, self.folder = job, step, step.world, folder
        self.report, self.stop, self.backend = report, stop, step.backend
        for line in _introduction(job):
            report.say(line)

        def before_commit() -> None:
            assert folder is not None
            check_lock()
            folder.flush()

        start = resume.start(job, step, folder, report)
        self.state, self.rows, self.tokens, self.current = start.state, start.rows, start.tokens, start.state.step
        self.checkpoints = Checkpoints(job, self.state.step, start.base, before_commit)
        self.reader = ThreadPoolExecutor(1, "batches")
        self.next_batch: Future[Batch] = self.reader.submit(job.train_batch, self.rows)
        self.stopping, self.cut_short, self.memory, self.next_agreement = False, False, 0.0, 0

    def run(self) -> None:
        job, spec, first = self.job, self.job.spec, self.state.step
        if first >= job.last_step and from_rank_zero(self.world.mesh, (locate(spec.out) / RESULTS).exists):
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
            if self._is_due(spec.eval.every) and not self.stopping:
                started = time.perf_counter()
                self._validate()
                self._sample()
                clock += time.perf_counter() - started
            if self._is_due(spec.checkpoint.every) and self.state.step < job.last_step and not self.stopping:
                self._save(background=True)
            self._sum_up_epoch()
            self.checkpoints.check()
        if self.stopping and (self.state.step == first or self.cut_short):
            # That step may have run half eagerly, which a straight run's does not.
            self.report.say(f"Stopped while starting, with nothing new to save. The run is at step {first}.")
            return
        self._save(background=False)
        self._finish()

    def _train_step(self, clock: float, first: int) -> float:
        self.current = self.state.step + 1
        batch, self.rows = self.next_batch.result(), self.rows + self.job.batch
        self.next_batch = self.reader.submit(self.job.train_batch, self.rows)
        self.state = self.step(self.state, batch)
        scalars = {name: x for name, x in self.state.metrics.items() if x.ndim == 0}
        metrics = dict(zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True))
        self.stop.then = lambda: None
        self.tokens += (tokens := real_tokens(batch))
        if self.state.step >= self.next_agreement:
            self._agree(time.perf_counter() - clock)
        self.cut_short = self.stopping and self.backend is not None and self.state.step == first + 1
        now = time.perf_counter()
        line: dict[str, float] = {
            "step": self.state.step,
            **{name: x for name, x in metrics.items() if name not in ("count", "skipped_in_a_row", "steps_at_scale")},
            "skipped": int(metrics["skipped"]),
            "tokens": self.tokens,
            "epoch": self.rows / self.job.data.train.count,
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
                f"changed the weights, which are saved in {self.checkpoints.history.at(self.state.step)}. "
                "Lower optimizer.lr or "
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

    def _is_due(self, every: int | str) -> bool:
        if self.state.step == self.job.last_step:
            return True
        return self._ends_epoch() if isinstance(every, str) else every > 0 and self.state.step % every == 0

    def _ends_epoch(self) -> bool:
        return self.rows % self.job.data.train.count < self.job.batch

    def _validate_at_start(self) -> None:
        def is_missing() -> bool:
            assert self.folder is not None
            return not any(line["step"] == self.state.step and "valid_loss" in line for line in self.folder.lines())

        if self.job.data.valid is None:
            return
        if (self.state.step == 0 or self._is_due(self.job.spec.eval.every)) and from_rank_zero(
            self.world.mesh, is_missing
        ):
            self._validate()
        elif self.backend:
            # So that no later step has to wait for it to compile.
            self.step.evaluate(self.state, next(self.job.valid_batches()))

    def _is_stopped(self) -> bool:
        self._agree(_AGREE_SECONDS)
        return self.stopping

    def _validate(self) -> None:
        means = self.job.data.valid and validate(self.step, self.state, self.job.valid_batches(), self._is_stopped)
        if means:
            del means["count"]
            if self.folder:
                self.folder.record({"step": self.state.step, **{f"valid_{name}": x for name, x in means.items()}})
            self.report.validation(self.state.step, means)

    def _sample(self) -> None:
        spec = self.job.spec
        for prompt in spec.eval.prompts:
            prompting = self.job.prompting
            ids = prompting.encode(prompt)
            options = {"temperature": spec.eval.temperature, "seed": spec.seed, "stop": prompting.stop}
            tokens = generate(self.step, self.state, ids, spec.eval.max_tokens, **options)  # type: ignore[arg-type]
            text = "".join(prompting.spell(ids, takewhile(lambda _: not self._is_stopped(), tokens)))
            if self.stopping:
                return
            self.report.say(f"step {self.state.step}/{self.job.steps}  {prompt}{' -> ' * prompting.chat}{text}")
            if self.folder:
                self.folder.record_sample({"step": self.state.step, "prompt": prompt, "text": text})

    def _sum_up_epoch(self) -> None:
        spec, epoch = self.job.spec, self.rows // self.job.data.train.count
        if (
            self.folder
            and self._ends_epoch()
            and (spec.train.epochs or "epoch" in (spec.checkpoint.every, spec.eval.every))
        ):
            steps = self.folder.last_steps(-(-self.job.data.train.count // self.job.batch))
            loss = fmean([line["loss"] for line in steps if line["loss"] is not None] or [float("nan")])
            seconds = sum(line["step_seconds"] for line in steps)
            self.report.say(f"epoch {epoch} ended at step {self.state.step}: mean loss {loss:.4f}, {seconds:,.1f} s")

    def _save(self, background: bool) -> None:
        self.checkpoints.save(self.state, self.rows, self.tokens, background)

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


def _introduction(job: Job) -> Iterator[str]:
    tensors = job.plan.tensors.values()
    total, trained = (
        sum(each.param.numel for each in tensors),
        sum(each.param.numel for each in tensors if each.trainable),
    )
    amount = (
        f"{total:,} parameters" if trained == total else f"{trained:,} of {total:,} parameters ({trained / total:.2%})"
    )
    yield (
        f"Training {amount} on {job.plan.device} ({job.plan.mesh}) in {job.plan.precision.name}: "
        f"{job.steps:,} steps of {job.batch:,} x {job.spec.data.seq_len:,} tokens."
    )
    yield from job.data.notes()


def _stop_compiling() -> None:
    torch.compiler.set_stance("force_eager")


def _peak_memory(world: World) -> int:
    if world.device.type != "cpu":
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
