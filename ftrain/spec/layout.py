"""The mesh and the batch size that a spec states."""

from dataclasses import replace
from itertools import pairwise

from ftrain.core.errors import UserError
from ftrain.costs.search import Choice
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import Plan
from ftrain.spec.pace import Pace
from ftrain.spec.schema import MAX_ROWS, MeshSpec, Spec

_DEFAULT_BATCH = 32


def stated_mesh(spec: Spec) -> Mesh:
    assert isinstance(spec.mesh, MeshSpec)
    return Mesh(**spec.mesh.model_dump())


def mesh_for(spec: Spec, devices: int) -> Mesh:
    """Returns the spec's mesh on `devices` devices. The axis that is -1, or else fsdp, takes what the others leave."""
    mesh = stated_mesh(spec)
    fitted = (mesh if mesh.size < 0 else replace(mesh, fsdp=-1)).over(devices)
    if fitted.size != devices:
        raise UserError(
            f"{devices} devices cannot form the mesh: the nearest is {fitted}. Use {fitted.size} devices, or change it."
        )
    return fitted


def batch_rows(spec: Spec) -> int:
    """Returns the number of rows in a step; for a ramp, the most."""
    return stated_pace(spec).batch


def stated_pace(spec: Spec) -> Pace:
    """Returns the rows of each step of a new run, from train.batch, train.batch_tokens or the default."""
    if isinstance(ramp := spec.train.batch, list):
        if ramp[0][0] or any(a[0] >= b[0] for a, b in pairwise(ramp)) or not all(0 < n <= MAX_ROWS for _, n in ramp):
            raise UserError(
                f"train.batch = {ramp} is no ramp. Give pairs [steps done, rows] whose steps rise from 0, such as "
                "[[0, 64], [1000, 256]]."
            )
        return Pace(tuple((step, rows) for step, rows in ramp), ramp[0][1])
    if spec.train.batch_tokens is None:
        return Pace.constant(ramp or _DEFAULT_BATCH)
    rows, rest = divmod(spec.train.batch_tokens, spec.data.seq_len)
    if rest or rows > MAX_ROWS:
        raise UserError(
            f"train.batch_tokens = {spec.train.batch_tokens} must be data.seq_len = {spec.data.seq_len} "
            f"times a whole number of rows, up to {MAX_ROWS:,}."
        )
    return Pace.constant(rows)


def with_choice(spec: Spec, choice: Choice) -> Spec:
    """Returns `spec` with the mesh, ZeRO-1, microbatch, remat and schedule of `choice`."""
    changed = {
        "mesh": MeshSpec(**vars(choice.mesh)),
        "sharding": spec.sharding.model_copy(update={"zero1": choice.zero1}),
        "train": spec.train.model_copy(update={"microbatch": choice.microbatch, "remat": choice.remat}),
        "pipeline": spec.pipeline.model_copy(update={"schedule": choice.schedule}),
    }
    return spec.model_copy(update=changed)


def require_even_batches(plan: Plan, pace: Pace) -> None:
    """Raises if any of a run's batches cannot be shared among the plan's data ranks."""
    for _, rows in pace.ramp:
        plan.split(rows)
