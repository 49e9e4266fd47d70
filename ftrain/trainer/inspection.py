"""`ftrain inspect-sharding`: a spec's Plan as plain data. It starts no rank and allocates no tensor."""

from dataclasses import replace
from math import prod
from typing import Any

from ftrain.compiler.mesh import NESTING, Layout, Mesh, split_dim
from ftrain.compiler.plan import Plan
from ftrain.core.errors import UserError
from ftrain.runtime.world import device_count, device_type
from ftrain.trainer.architecture import Architecture
from ftrain.trainer.origin import Origin
from ftrain.trainer.spec import Spec


def inspect(spec: Spec, devices: int | None = None) -> dict[str, Any]:
    """Shapes and bytes are those of the fullest rank that holds a tensor."""
    device = device_type() if spec.train.device == "auto" else spec.train.device
    origin = Origin(spec)
    plan = Architecture(origin, origin.config.classes).plan(_mesh(Mesh(**spec.mesh.model_dump()), devices), device)
    corner, itemsize = plan.mesh.coordinates(0), plan.precision.storage.itemsize
    tensors = []
    for path, tensor in plan.tensors.items():
        local = plan.mesh.box(tensor.shape, tensor.storage, corner).sizes
        tensors.append(
            {
                "path": path,
                "shape": list(tensor.shape),
                "axes": list(tensor.param.axes),
                "placements": _placements(plan, tensor.storage),
                "optimizer_placements": _placements(plan, tensor.optimizer),
                "local_shape": list(local),
                "bytes": prod(local) * itemsize,
                "pp": list(tensor.owners),
            }
        )
    held = [sum(t["bytes"] for t in tensors if index in t["pp"]) for index in range(plan.mesh.pp)]  # type: ignore[misc, operator]
    return {
        "mesh": vars(plan.mesh),
        "parameters": sum(tensor.param.numel for tensor in plan.tensors.values()),
        "weights_gib": max(held) / 2**30,
        "tensors": tensors,
        "stages": [
            {"pp": stage % plan.mesh.pp, "pieces": [plan.model.pieces[piece].name for piece in pieces]}
            for stage, pieces in enumerate(plan.stages)
        ],
    }


def _mesh(mesh: Mesh, devices: int | None) -> Mesh:
    if devices is None:
        return mesh.over(device_count(device_type()))
    fitted = (mesh if mesh.size < 0 else replace(mesh, fsdp=-1)).over(devices)
    if fitted.size != devices:
        raise UserError(
            f"{devices} devices cannot form the mesh: the nearest is {fitted}. Use {fitted.size} devices, or change it."
        )
    return fitted


def _placements(plan: Plan, layout: Layout) -> dict[str, str]:
    dims = {axis: split_dim(layout, axis) for axis in NESTING if axis != "pp" and plan.mesh[axis] > 1}
    return {axis: "Replicate()" if dim is None else f"Shard({dim})" for axis, dim in dims.items()}
