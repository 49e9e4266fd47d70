"""`ftrain inspect-sharding`: a spec's Plan and its costs as plain data. It starts no rank and allocates no tensor."""

from collections.abc import Iterator
from math import prod
from typing import Any

from ftrain.backends import find_backend
from ftrain.backends.hardware import LOCAL
from ftrain.commands.budget import budget
from ftrain.core import tree
from ftrain.core.errors import unknown
from ftrain.costs.estimate import Estimate, pretend_ranks
from ftrain.plan.mesh import Layout, nesting, split_dim
from ftrain.plan.plan import Plan
from ftrain.plan.sharding import require_matches
from ftrain.spec.estimating import backend_of, hardware_for, sketch, with_mesh
from ftrain.spec.layout import batch_rows, mesh_for, require_even_batches, stated_mesh, stated_pace
from ftrain.spec.schema import Spec


def inspect(
    spec: Spec, devices: int | None = None, hardware: str = LOCAL, only: str | None = None, tile: str | None = None
) -> dict[str, Any]:
    """Returns a spec's placements, pipeline stages, collectives and memory as data that can be written as JSON.

    Shapes and bytes are those of the fullest rank. `only` is a glob that selects the tensors to list, and `tile` is the
    path of a tensor whose shards are listed with their ranks.
    """
    here = find_backend().device_count()
    spec = with_mesh(spec, devices or here, hardware)
    mesh = mesh_for(spec, devices) if devices else stated_mesh(spec).over(here)
    figures, (architecture, optimizer, estimator) = hardware_for(spec, hardware, mesh.size), sketch(spec)
    plan = architecture.plan(mesh, backend_of(figures))
    require_even_batches(plan, stated_pace(spec))
    globs = [only, f"*{only}*"] if only else ["*"]
    require_matches("--tensors", globs[-1:], plan.tensors)
    tiles = {"tiles": list(_tiles(plan, tile))} if tile else {}
    with pretend_ranks(max(mesh.pp, mesh.size // mesh.pp)):
        estimate = estimator(plan, optimizer, trace_update=True)
    timing = estimate.timing(figures)
    return {
        "mesh": vars(mesh),
        "device": figures.device,
        "hardware": figures.name,
        "precision": plan.precision.name,
        "parameters": sum(tensor.param.numel for tensor in plan.tensors.values()),
        "trainable_parameters": sum(tensor.param.numel for tensor in plan.tensors.values() if tensor.trainable),
        "microbatches": estimate.microbatches,
        "microbatch": plan.split(batch_rows(spec))[1],
        "tensors": [_tensor(plan, path) for path in plan.tensors if tree.matches(path, globs)],
        **tiles,
        "stages": [
            {
                "pp": plan.schedule.stage_ranks[stage],
                "shared": plan.schedule.is_shared(stage),
                "pieces": [plan.model.pieces[piece].name for piece in pieces],
            }
            for stage, pieces in enumerate(plan.stages)
        ],
        "schedule": plan.schedule.name,
        "timeline": [{**vars(span.work), "start": span.start, "end": span.end} for span in timing.spans],
        "collectives": list(_collectives(estimate)),
        "weights_gib": max(ledger.memory["weights"] for ledger in estimate.ledgers) / 2**30,
        "memory": {kind: size / 2**30 for kind, size in estimate.fullest.memory.items()},
        "memory_gib": estimate.memory_gib,
        "fullest_pp": [ledger.peak for ledger in estimate.ledgers].index(estimate.fullest.peak),
        "usable_gib": figures.usable_gib,
        **budget(spec, estimate, figures),
    }


def _tensor(plan: Plan, path: str) -> dict[str, Any]:
    tensor = plan.tensors[path]
    local = plan.shard_shape(path, tensor.storage)
    return {
        "path": path,
        "shape": list(tensor.shape),
        "axes": list(tensor.param.axes),
        "placements": _placements(plan, tensor.storage),
        "optimizer_placements": _placements(plan, tensor.optimizer),
        "local_shape": list(local),
        "bytes": prod(local) * tensor.dtype.itemsize,
        "pp": list(tensor.owners),
        "trainable": tensor.trainable,
    }


def _placements(plan: Plan, layout: Layout) -> dict[str, str]:
    dims = {axis: split_dim(layout, axis) for axis in nesting(layout) if plan.mesh[axis] > 1}
    dims = {axis: dim for axis, dim in dims.items() if axis != "pp" or dim is not None}
    return {axis: "Replicate()" if dim is None else f"Shard({dim})" for axis, dim in dims.items()}


def _tiles(plan: Plan, path: str) -> Iterator[dict[str, Any]]:
    if path not in plan.tensors:
        raise unknown("tensor for --tile", path, plan.tensors)
    tensor, holders = plan.tensors[path], {}  # type: ignore[var-annotated]
    for rank in range(plan.mesh.size):
        if (place := plan.mesh.coordinates(rank))["pp"] in tensor.owners:
            holders.setdefault(plan.mesh.box(tensor.shape, tensor.storage, place), []).append(rank)
    for box, ranks in holders.items():
        if box.numel:
            yield {
                "path": path,
                "axes": list(tensor.param.axes),
                "offsets": box.offsets,
                "sizes": box.sizes,
                "ranks": ranks,
            }


def _collectives(estimate: Estimate) -> Iterator[dict[str, Any]]:
    """Yields the collectives of one rank at each pp coordinate.

    `bytes` is the size of that rank's input to one call. `whole_bytes` differs for an all-gather, where it is the size
    of the result, so that it compares with a reduce-scatter's.
    """
    for pp, ledger in enumerate(estimate.ledgers):
        for collective, count in (ledger.between + ledger.inside).items():
            whole = collective.bytes * (estimate.plan.mesh[collective.axis] if collective.op == "all_gather" else 1)
            yield {"pp": pp, **collective._asdict(), "whole_bytes": whole, "count": count}
