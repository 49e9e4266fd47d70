"""The mesh and the batch size that a spec states."""

from dataclasses import replace

from ftrain.core.errors import UserError
from ftrain.costs.search import Choice
from ftrain.plan.mesh import Mesh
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
    """Returns the number of rows in a step, from train.batch, train.batch_tokens or the default."""
    if spec.train.batch_tokens is None:
        return spec.train.batch or _DEFAULT_BATCH
    rows, rest = divmod(spec.train.batch_tokens, spec.data.seq_len)
    if rest or rows > MAX_ROWS:
        raise UserError(
            f"train.batch_tokens = {spec.train.batch_tokens} must be data.seq_len = {spec.data.seq_len} "
            f"times a whole number of rows, up to {MAX_ROWS:,}."
        )
    return rows


def with_choice(spec: Spec, choice: Choice) -> Spec:
    """Returns `spec` with the mesh, ZeRO-1, microbatch and remat settings of `choice`."""
    changed = {
        "mesh": MeshSpec(**vars(choice.mesh)),
        "sharding": spec.sharding.model_copy(update={"zero1": choice.zero1}),
        "train": spec.train.model_copy(update={"microbatch": choice.microbatch, "remat": choice.remat}),
    }
    return spec.model_copy(update=changed)
