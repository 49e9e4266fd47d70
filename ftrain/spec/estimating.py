"""Predicts a spec's costs from shapes alone, with no data read and no weight loaded."""

from collections.abc import Sequence

import torch

from ftrain.backends import Backend, backend_for, find_backend, imagined_backend
from ftrain.backends.hardware import KNOWN, LOCAL, Hardware, hardware_named
from ftrain.compiler.joint import Value
from ftrain.core.errors import UserError
from ftrain.costs.estimate import Estimator, pretend_ranks
from ftrain.costs.search import Candidate, Choice, Search, Space
from ftrain.optim import Transform
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import REMATS, Plan
from ftrain.spec.architecture import Architecture
from ftrain.spec.datasets import Datasets
from ftrain.spec.layout import batch_rows, stated_pace, with_choice
from ftrain.spec.optimizer import make_optimizer
from ftrain.spec.origin import Origin
from ftrain.spec.schema import Spec


def hardware_for(spec: Spec, name: str, devices: int) -> Hardware:
    """Returns the figures of the named hardware.

    For "local", they are those of one of `devices` ranks here, or an H100's if this machine lacks train.device.
    """
    wanted, here = spec.train.device, find_backend()
    if name != LOCAL:
        return hardware_named(name)
    return find_backend(wanted).hardware(devices) if wanted in ("auto", "cpu", here.device) else KNOWN["h100"]


def backend_of(hardware: Hardware) -> Backend:
    """Returns the backend to predict with. For hardware other than "local", it does not depend on this machine."""
    return backend_for(hardware.device) if hardware.name == LOCAL else imagined_backend(hardware)


def sketch(spec: Spec) -> tuple[Architecture, Transform, Estimator]:
    """Returns a spec's model, optimizer and cost estimator. Data that is not on this machine is assumed to be text."""
    origin = Origin(spec)
    try:
        forms = Datasets(origin).local_forms
    except UserError:
        forms = {"classes" if spec.data.classify or origin.config.is_classifier else "pairs" if spec.dpo else "stream"}
    classes = origin.config.classes or (("0", "1") if "classes" in forms else None)
    architecture = Architecture.of(origin, classes, "pairs" in forms)
    optimizer = make_optimizer(spec.optimizer, spec.train.steps or 1, architecture.model)
    shape, names = (
        (batch_rows(spec), spec.data.seq_len),
        ["tokens", "targets", *["documents"] * bool(forms - {"stream"})],
    )
    batch = dict.fromkeys(names, Value(shape, shape, torch.int64))
    if "pairs" in forms:
        batch |= dict.fromkeys(("branches", "positions", "ends"), batch["tokens"])
        batch["reference"] = Value(shape, shape, torch.float32)
    return architecture, optimizer, Estimator(batch, fused=spec.train.compile in (True, "inductor"))


def layouts_for(spec: Spec, devices: int, hardware_name: str = LOCAL, keep_stated: bool = False) -> list[Candidate]:
    """Returns the best layouts that fit, best first. With `keep_stated`, the spec's own microbatch and remat stay."""
    hardware, train, (architecture, optimizer, estimator) = (
        hardware_for(spec, hardware_name, devices),
        spec.train,
        sketch(spec),
    )
    remats: Sequence[str] = [train.remat] if keep_stated and "remat" in train.model_fields_set else REMATS

    def make_plan(choice: Choice) -> Plan:
        return architecture.plan(choice.mesh, backend_of(hardware), choice)

    # Raises any mistake in the spec itself, which in the search would only rule out every layout.
    make_plan(Choice(Mesh()))
    schedules = [spec.pipeline.schedule] if "schedule" in spec.pipeline.model_fields_set else Space.schedules
    space = Space(devices, schedules, remats, train.microbatch if keep_stated else None, stated_pace(spec).unit)
    with pretend_ranks(devices):
        found = Search(make_plan, optimizer, estimator, hardware, space).ranked()
    if not found:
        raise UserError(
            f"No layout of {devices} x {hardware.name} ({hardware.memory_gib:.3g} GiB each) both fits and divides the "
            f"batch of {stated_pace(spec).unit} rows. Use more devices, train.precision=bf16-pure or [lora], or "
            "change train.batch."
        )
    return found


def with_mesh(spec: Spec, devices: int, hardware: str = LOCAL) -> Spec:
    """Returns `spec`, with the best layout if its mesh is "auto"."""
    if spec.mesh != "auto":
        return spec
    return with_choice(spec, layouts_for(spec, devices, hardware, keep_stated=True)[0].choice)
