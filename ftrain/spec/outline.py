"""A spec's model, optimizer and batch as shapes alone: enough to predict a run, with no data read or weight loaded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ftrain.backends import Backend, backend_for, find_backend, imagined_backend
from ftrain.backends.hardware import KNOWN, LOCAL, Hardware, hardware_named
from ftrain.compiler.joint import Value
from ftrain.core.errors import UserError
from ftrain.costs.estimate import Estimator, pretend_ranks
from ftrain.costs.search import Candidate, Choice, search
from ftrain.optim import Transform
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import REMATS, Plan
from ftrain.spec.architecture import Architecture
from ftrain.spec.datasets import Datasets
from ftrain.spec.optimizer import make_optimizer
from ftrain.spec.origin import Origin
from ftrain.spec.pace import Pace
from ftrain.spec.schema import MAX_ROWS, MeshSpec, Spec

_DEFAULT_BATCH = 32


@dataclass(frozen=True)
class Outline:
    spec: Spec
    hardware_name: str = LOCAL

    def hardware(self, devices: int) -> Hardware:
        wanted, here = self.spec.train.device, find_backend()
        if self.hardware_name != LOCAL:
            return hardware_named(self.hardware_name)
        return find_backend(wanted).hardware(devices) if wanted in ("auto", "cpu", here.device) else KNOWN["h100"]

    def backend(self, hardware: Hardware) -> Backend:
        """Other hardware's must not depend on this machine's."""
        return backend_for(hardware.device) if hardware.name == LOCAL else imagined_backend(hardware.device)

    @cached_property
    def architecture(self) -> Architecture:
        classes = self._origin.config.classes or (("0", "1") if "classes" in self._forms else None)
        return Architecture(self._origin, classes)

    @cached_property
    def optimizer(self) -> Transform:
        return make_optimizer(self.spec.optimizer, self.spec.train.steps or 1, self.architecture.model, Pace(1, 1))

    @cached_property
    def estimator(self) -> Estimator:
        spec = self.spec
        shape = batch_rows(spec), spec.data.seq_len
        names = ["tokens", "targets", *["documents"] * bool(self._forms - {"stream"})]
        fused = spec.train.compile in (True, "inductor")
        return Estimator(dict.fromkeys(names, Value(shape, shape, torch.int64)), fused)

    def search(self, devices: int, keep_stated: bool = False) -> list[Candidate]:
        """With `keep_stated`, a microbatch or a remat that the spec sets stays as it is."""
        hardware, train = self.hardware(devices), self.spec.train
        remats: Sequence[str] = [train.remat] if keep_stated and "remat" in train.model_fields_set else REMATS

        def make_plan(choice: Choice) -> Plan:
            return self.architecture.plan(choice.mesh, self.backend(hardware), choice)

        # A fault of the spec's own would otherwise only rule out every layout.
        make_plan(Choice(Mesh()))
        with pretend_ranks(devices):
            found = search(
                make_plan,
                self.optimizer,
                self.estimator,
                devices,
                hardware,
                train.microbatch if keep_stated else None,
                remats,
            )
        if not found:
            raise UserError(
                f"No layout of {devices} x {hardware.name} ({hardware.memory_gib:.3g} GiB each) both fits and "
                f"divides the batch of {batch_rows(self.spec)} rows. Use more devices, "
                "train.precision=bf16-pure or [lora], or "
                "change train.batch."
            )
        return found

    @cached_property
    def _origin(self) -> Origin:
        return Origin(self.spec)

    @cached_property
    def _forms(self) -> set[str]:
        """Data that is not on this machine is taken for a stream."""
        with suppress(UserError):
            return Datasets(self._origin).local_forms
        return {"classes"} if self.spec.data.classify or self._origin.config.is_classifier else {"stream"}


def with_choice(spec: Spec, choice: Choice) -> Spec:
    changed = {
        "mesh": MeshSpec(**vars(choice.mesh)),
        "sharding": spec.sharding.model_copy(update={"zero1": choice.zero1}),
        "train": spec.train.model_copy(update={"microbatch": choice.microbatch, "remat": choice.remat}),
    }
    return spec.model_copy(update=changed)


def with_mesh(spec: Spec, devices: int, hardware: str = LOCAL) -> Spec:
    """`spec`, with the best layout if its mesh is "auto"."""
    if spec.mesh != "auto":
        return spec
    return with_choice(spec, Outline(spec, hardware).search(devices, keep_stated=True)[0].choice)


def stated_mesh(spec: Spec) -> Mesh:
    assert isinstance(spec.mesh, MeshSpec)
    return Mesh(**spec.mesh.model_dump())


def mesh_for(spec: Spec, devices: int) -> Mesh:
    """The spec's, with fsdp taking what the other axes leave."""
    mesh = stated_mesh(spec)
    fitted = (mesh if mesh.size < 0 else replace(mesh, fsdp=-1)).over(devices)
    if fitted.size != devices:
        raise UserError(
            f"{devices} devices cannot form the mesh: the nearest is {fitted}. Use {fitted.size} devices, or change it."
        )
    return fitted


def batch_rows(spec: Spec) -> int:
    if spec.train.batch_tokens is None:
        return spec.train.batch or _DEFAULT_BATCH
    rows, rest = divmod(spec.train.batch_tokens, spec.data.seq_len)
    if rest or rows > MAX_ROWS:
        raise UserError(
            f"train.batch_tokens = {spec.train.batch_tokens} must be data.seq_len = {spec.data.seq_len} "
            f"times a whole number of rows, up to {MAX_ROWS:,}."
        )
    return rows
