"""TensorBoard and Weights & Biases, which get every line of metrics.jsonl. Neither is used unless asked for."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

from upath import UPath

from ftrain.checkpoint import storage
from ftrain.core.errors import Unavailable
from ftrain.core.extras import optional
from ftrain.core.redaction import redacted
from ftrain.spec.schema import Spec

Track = Callable[[dict[str, Any]], None]

# Lines are buffered for this long, since sending several together costs far less than sending each alone.
_HOLD_SECONDS = 1.0

TENSORBOARD, WANDB_ID = "tensorboard", "wandb_id.txt"


def check_trackers(spec: Spec) -> None:
    """Raises if the spec asks for a tracker whose package is not installed."""
    for name in ("tensorboard", "wandb"):
        if getattr(spec.log, name):
            optional(name, extra=name, user=f"log.{name}")


@contextmanager
def tracking(spec: Spec, out: UPath, step: int) -> Iterator[list[Track]]:
    """Opens the spec's trackers for a run that starts at `step`, and yields the functions to call with each line."""
    with ExitStack() as stack:
        wanted = [(spec.log.tensorboard, _tensorboard), (spec.log.wandb, _wandb)]
        tracks = [stack.enter_context(tracker(spec, out, step)) for is_on, tracker in wanted if is_on]
        held: list[dict[str, Any]] = []
        sent = time.monotonic()

        def send() -> None:
            nonlocal sent
            for track, line in product(tracks, held):
                track(line)
            held.clear()
            sent = time.monotonic()

        def hold(line: dict[str, Any]) -> None:
            held.append(line)
            if time.monotonic() - sent > _HOLD_SECONDS:
                send()

        stack.callback(send)
        yield [hold] if tracks else []


@contextmanager
def _tensorboard(spec: Spec, out: UPath, step: int) -> Iterator[Track]:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

    # What an earlier attempt wrote past `step` is hidden, as its weights are gone.
    with SummaryWriter(str(out / TENSORBOARD), purge_step=step + bool(step), max_queue=1000, flush_secs=10) as writer:

        def track(line: dict[str, Any]) -> None:
            values = [Summary.Value(tag=name, simple_value=x) for name, x in line.items() if name != "step"]
            writer.file_writer.add_summary(Summary(value=values), line["step"])

        yield track


@contextmanager
def _wandb(spec: Spec, out: UPath, step: int) -> Iterator[Track]:
    # Only what the user asked to log leaves the machine.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not (step and (out / WANDB_ID).exists()):
        storage.write_atomically(out / WANDB_ID, secrets.token_hex(6).encode())
    try:
        # wandb records the command line too, which may hold secrets.
        sys.argv[:] = redacted(sys.argv)
        run = wandb.init(
            project=spec.log.wandb,
            name=out.name,
            id=(out / WANDB_ID).read_text(),
            resume="allow",
            dir=str(out) if storage.is_local(out) else None,
            config=redacted(spec.model_dump(exclude_none=True)),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise Unavailable(f"log.wandb cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    with run:
        # wandb's own step counter cannot go back, but a resumed run's steps may.
        run.define_metric("*", step_metric="step")
        yield run.log
