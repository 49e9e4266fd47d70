"""A spec made concrete: model, data, optimizer and plan. Making one checks all that needs no ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from ftrain import optim
from ftrain.checkpoint.pretrained import describe
from ftrain.compiler.mesh import Mesh
from ftrain.compiler.plan import Plan
from ftrain.core.errors import UserError
from ftrain.core.keys import seed_of
from ftrain.data.order import row_numbers
from ftrain.data.rows import RandomRows, Rows, StreamRows, as_batch
from ftrain.data.sources import RANDOM, is_text, open_stream
from ftrain.data.stream import Stream
from ftrain.runtime.runner import check_backend
from ftrain.runtime.world import device_count, device_type, started_ranks
from ftrain.trainer.architecture import Architecture
from ftrain.trainer.spec import MAX_ROWS, MeshSpec, OptimizerSpec, Spec

_DEFAULT_BATCH, _RANDOM_VALID_ROWS = 32, 64
_OWN_KEYS: dict[str, dict[str, Any]] = {
    "adamw": {"betas": [0.9, 0.95], "eps": 1e-8},
    "sgd": {"momentum": 0.0},
}


@dataclass(frozen=True)
class Job:
    spec: Spec
    architecture: Architecture
    plan: Plan
    train_rows: Rows
    valid_rows: Rows | None
    batch: int
    steps: int
    optimizer: optim.Transform

    @property
    def last_step(self) -> int:
        return min(self.steps, self.spec.train.stop_at or self.steps)

    @cached_property
    def tokenizer_name(self) -> str | None:
        """None where ids come ready made and no tokenizer was named, since the default did not make them."""
        architecture = self.architecture
        named = architecture.spec.data.tokenizer or (architecture.pretrained and architecture.pretrained.tokenizer)
        return architecture.tokenizer_name if named or is_text(self.spec.data.train) else None

    def train_batch(self, position: int) -> dict[str, Tensor]:
        """The batch that starts `position` rows into the run."""
        start = 0 if self.spec.train.overfit else position
        positions = range(start, start + self.batch)
        return as_batch(
            self.train_rows.read(row_numbers(positions, self.train_rows.count, self.spec.seed, self.spec.data.shuffle))
        )

    def valid_batches(self) -> Iterator[dict[str, Tensor]]:
        """Each row once. The last batch is filled with rows past the end, which have no targets."""
        assert self.valid_rows is not None
        end = self.valid_rows.count
        count = min(end, self.spec.eval.rows or end)
        for start in range(0, count, self.batch):
            numbers = [n if n < count else end + 1 for n in range(start, start + self.batch)]
            yield as_batch(self.valid_rows.read(numbers))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint, by the keys that set it."""
        spec, model = self.spec, describe(self.architecture.config)
        tokenizer = self.architecture.tokenizer.fingerprint
        return {
            "model.name": model.pop("family"),
            "data.tokenizer": tokenizer,
            **{f"model.{key}": value for key, value in model.items()},
            "model.weights": spec.model.weights,
            "data.valid": spec.data.valid if isinstance(spec.data.valid, float) else None,
            "data.train": self.train_rows.fingerprint,
            "data.seq_len": spec.data.seq_len,
            "data.shuffle": spec.data.shuffle,
            "seed": spec.seed,
            "train.trainable": [path for path, tensor in self.plan.tensors.items() if not tensor.trainable],
            "optimizer.name": spec.optimizer.name,
            "optimizer.momentum": bool(spec.optimizer.momentum),
        }


def make_job(spec: Spec) -> Job:
    device = device_type(spec.train.device)
    mesh = _mesh(spec, device)
    architecture = Architecture(spec)
    plan = architecture.plan(mesh, device)
    seq_len, batch = spec.data.seq_len, _batch(spec)
    check_backend(spec.train.compile)
    plan.split(batch)
    plan.spans(seq_len, 0)
    if seq_len > (context := getattr(architecture.config, "context", seq_len)):
        raise UserError(f"data.seq_len is {seq_len}, but the model has {context} positions. Lower data.seq_len.")
    train_rows, valid_rows = _rows(spec, architecture)
    if spec.train.epochs and spec.data.train == RANDOM:
        raise UserError('"random" data has no epochs. Set train.steps or train.tokens.')
    rows = (spec.train.epochs or 0) * train_rows.count or (spec.train.tokens or 0) / seq_len
    steps = spec.train.steps or math.ceil(rows / batch)
    settings = _optimizer_settings(spec.optimizer)
    resolved = spec.model_copy(
        update={
            "mesh": MeshSpec(**vars(mesh)),
            "train": spec.train.model_copy(update={} if spec.train.batch_tokens else {"batch": batch}),
            "optimizer": spec.optimizer.model_copy(update=settings),
        }
    )
    optimizer = _optimizer(spec.optimizer, settings, steps)
    return Job(resolved, architecture, plan, train_rows, valid_rows, batch, steps, optimizer)


def _mesh(spec: Spec, device: str) -> Mesh:
    started = started_ranks()
    mesh = Mesh(**spec.mesh.model_dump()).over(started or device_count(device))
    if started and mesh.size != started:
        raise UserError(
            f"The mesh ({mesh}) needs {mesh.size} ranks, but {started} were started. "
            "Change one or the other, or set a mesh axis to -1 to take the rest."
        )
    if not started and device != "cpu" and mesh.size > device_count(device):
        raise UserError(
            f"The mesh ({mesh}) needs {mesh.size} devices, and this machine has {device_count(device)}. "
            "Make the mesh smaller, or start the run on several machines with torchrun or Slurm."
        )
    return mesh


def _batch(spec: Spec) -> int:
    if spec.train.batch_tokens is None:
        return spec.train.batch or _DEFAULT_BATCH
    rows, rest = divmod(spec.train.batch_tokens, spec.data.seq_len)
    if rest or rows > MAX_ROWS:
        raise UserError(
            f"train.batch_tokens = {spec.train.batch_tokens} must be data.seq_len = {spec.data.seq_len} "
            f"times a whole number of rows, up to {MAX_ROWS:,}."
        )
    return rows


def _rows(spec: Spec, architecture: Architecture) -> tuple[Rows, Rows | None]:
    data, vocab = spec.data, architecture.config.vocab

    def rows(key: str, stream: Stream | None) -> Rows:
        validating = key == "valid"
        if stream is None:
            return RandomRows(
                seed_of(spec.seed, key), vocab, data.seq_len, _RANDOM_VALID_ROWS if validating else 1 << 60
            )
        found = StreamRows(stream, data.seq_len, keep_tail=validating)
        if not found.count:
            mend = "Give it more text" if validating else "Give it more text, or lower data.seq_len"
            raise UserError(
                f"data.{key} ({getattr(data, key)}) has {len(stream)} tokens, too few for one row, which "
                f"needs {2 if validating else data.seq_len + 1}. {mend}."
            )
        if (largest := stream.survey[1]) >= vocab:
            raise UserError(
                f"data.{key} ({getattr(data, key)}) holds the token id {largest}, but the model's vocabulary "
                f"has ids 0 to {vocab - 1}. Set model.vocab to {largest + 1} or more, or use the model's tokenizer."
            )
        return found

    def opened(source: str) -> Stream | None:
        return None if source == RANDOM else open_stream(source, architecture.tokenizer)

    train = opened(data.train)
    if not isinstance(data.valid, float):
        return rows("train", train), rows("valid", opened(data.valid)) if data.valid else None
    if train is None:
        return rows("train", None), rows("valid", None)
    cut = len(train) - round(len(train) * data.valid)
    return rows("train", train.cut(0, cut)), rows("valid", train.cut(cut, len(train)))


def _optimizer_settings(spec: OptimizerSpec) -> dict[str, Any]:
    own = _OWN_KEYS[spec.name]
    given = spec.model_dump(include={key for keys in _OWN_KEYS.values() for key in keys}, exclude_none=True)
    for key in sorted(given.keys() - own.keys()):
        raise UserError(f"optimizer.{key} is no setting of {spec.name}. Remove it, or choose another optimizer.")
    if spec.floor is not None and spec.schedule == "constant":
        raise UserError("optimizer.floor is where a decay ends, and the constant schedule has none. Remove it.")
    return own | given


def _optimizer(spec: OptimizerSpec, settings: dict[str, Any], steps: int) -> optim.Transform:
    if spec.schedule == "constant":
        rate = optim.constant(spec.lr, spec.warmup)
    else:
        rate = getattr(optim, spec.schedule)(spec.lr, steps, spec.warmup, spec.floor or 0.0)
    descent = getattr(optim, spec.name)(rate, weight_decay=spec.weight_decay, no_decay=spec.no_decay, **settings)
    return optim.chain(*([optim.clip_by_global_norm(spec.clip)] if spec.clip else []), descent)
