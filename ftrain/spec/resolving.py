"""Resolves a spec into a Job. Everything that can be checked before the ranks start is checked here."""

import math
from dataclasses import asdict
from typing import Any

from ftrain.backends import Backend, find_backend
from ftrain.core.errors import UserError
from ftrain.data.tokenizers import ByteTokenizer
from ftrain.plan.mesh import Mesh
from ftrain.runtime.graph_cache import check_compiler
from ftrain.runtime.world import started_ranks
from ftrain.spec.architecture import Architecture
from ftrain.spec.datasets import Datasets
from ftrain.spec.estimating import with_mesh
from ftrain.spec.job import Job
from ftrain.spec.layout import require_even_batches, stated_mesh, stated_pace
from ftrain.spec.optimizer import own_settings
from ftrain.spec.origin import Origin
from ftrain.spec.pace import Pace
from ftrain.spec.schema import DpoSpec, MeshSpec, OptimizerSpec, Spec


def resolve(spec: Spec, training: bool = True) -> Job:
    """Opens what a spec names, and fills in its defaults. Without `training`, only the validation data is needed."""
    backend = find_backend(spec.train.device)
    spec = with_mesh(spec, started_ranks() or backend.device_count())
    mesh, origin, pace = _mesh(spec, backend), Origin(spec), stated_pace(spec)
    check_compiler(spec.train.compile)
    settings, positions = own_settings(spec.optimizer), getattr(origin.config, "context", math.inf)
    if spec.data.seq_len > positions:
        raise UserError(
            f"data.seq_len is {spec.data.seq_len}, but the model has {positions} positions. Lower data.seq_len."
        )
    _require_tokenizer(origin, data := Datasets(origin))
    architecture = Architecture.of(origin, data.classes, data.has_pairs)
    plan = architecture.plan(mesh, backend)
    if not training and not (spec.train.batch or spec.train.batch_tokens):
        pace = Pace.constant(mesh.data_ranks * max(1, 4096 // spec.data.seq_len))
    require_even_batches(plan, pace)
    plan.spans(spec.data.seq_len, 0)
    job = Job(_filled_in(architecture, data, mesh, pace.batch, settings), architecture, data, plan, pace, training)
    data.check(training)
    if training:
        _require_new_tokens_to_train(job)
        job.load_code()
        if spec.eval.patience and not data.valid:
            raise UserError("eval.patience goes by the validation loss, and there is no data.valid. Set that too.")
    for prompt in spec.eval.prompts:
        if len(job.prompting.encode(prompt)) > positions:
            raise UserError(
                f"The prompt {prompt!r:.60} of eval.prompts is longer than the model's positions. Shorten it."
            )
    return job


def _filled_in(architecture: Architecture, data: Datasets, mesh: Mesh, batch: int, optimizer: dict[str, Any]) -> Spec:
    """Returns the spec with the defaults that depend on the machine, the weights and the data."""
    origin, spec = architecture.origin, architecture.origin.spec
    changes: dict[str, dict[str, Any]] = {
        "optimizer": optimizer,
        "train": {} if spec.train.batch_tokens or spec.train.batch else {"batch": batch},
    }
    if spec.optimizer.no_decay != OptimizerSpec().no_decay:
        changes["optimizer"] = optimizer | {"no_decay": sorted(spec.optimizer.no_decay)}
    if origin.pretrained and origin.config.vocab != origin.pretrained.config.vocab:
        changes["model"] = {"vocab": origin.config.vocab}
    if data.has_bos:
        changes["data"] = {"bos": True}
    if lora := architecture.lora:
        changes["lora"] = asdict(lora) | {"targets": list(lora.targets)}
    sections = {name: getattr(spec, name).model_copy(update=keys) for name, keys in changes.items()}
    if data.has_pairs and not spec.objective:
        sections["dpo"] = spec.dpo or DpoSpec()
    return spec.model_copy(update=sections | {"mesh": MeshSpec(**vars(mesh))})


def _require_tokenizer(origin: Origin, data: Datasets) -> None:
    pretrained = origin.pretrained
    is_foreign = pretrained and pretrained.source and origin.config.vocab > ByteTokenizer.size
    if is_foreign and not origin.named_tokenizer and data.is_text and pretrained and pretrained.tensors() is not None:
        raise UserError(
            f"The weights at {pretrained.source} bring no tokenizer.json or tokenizer.model, and the data is text. "
            'Set data.tokenizer to theirs; or to "bytes", if you mean that.'
        )


def _require_new_tokens_to_train(job: Job) -> None:
    pretrained, config = job.architecture.origin.pretrained, job.architecture.config
    if pretrained and config.vocab > pretrained.config.vocab and job.data.largest_id >= pretrained.config.vocab:
        by_token = [path for path in ("embed", "head") if path in job.plan.tensors]
        if not all(job.plan.tensors[path].trainable for path in by_token):
            raise UserError(
                "The data has tokens that are new to the model, and their rows are frozen, so they could not be "
                f"learned. Add {by_token} to train.trainable."
            )


def _mesh(spec: Spec, backend: Backend) -> Mesh:
    started = started_ranks()
    mesh = stated_mesh(spec).over(started or backend.device_count())
    if started and mesh.size != started:
        raise UserError(
            f"The mesh ({mesh}) needs {mesh.size} ranks, but {started} were started. "
            "Change one or the other, or set a mesh axis to -1 to take the rest."
        )
    if not started and not backend.is_host and mesh.size > backend.device_count():
        raise UserError(
            f"The mesh ({mesh}) needs {mesh.size} devices, and this machine has {backend.device_count()}. "
            "Make the mesh smaller, or start the run on several machines with torchrun or Slurm."
        )
    return mesh
