"""The optimizer's state and work. Equal blocks are traced once, so depth costs nothing."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from ftrain.compiler.graph import Graph
from ftrain.compiler.treewise import RankPlace, TreeProgram, Unit
from ftrain.compiler.update import compile_update, optimizer_slots
from ftrain.core import tree
from ftrain.core.param import Param
from ftrain.costs.graphs import GraphCost, graph_cost
from ftrain.optim import Transform
from ftrain.plan.mesh import nesting, without
from ftrain.plan.plan import Plan, TensorPlan


@dataclass(frozen=True)
class UpdateCost:
    """The size of the optimizer's state and the cost of its update, on one rank."""

    state: Mapping[Unit, int]
    """The bytes of optimizer state that a rank holds for each unit."""
    work: Mapping[Unit, list[GraphCost]] = field(default_factory=dict)
    sums: list[int] = field(default_factory=list)
    """The number of tree-wide sums that each phase takes."""


def update_cost(
    plan: Plan,
    optimizer: Transform,
    terms: Mapping[str, tuple[int, ...]] | None = None,
    device_mesh: Callable[[tuple[str, ...]], DeviceMesh | None] = lambda _: None,
    fused: bool = True,
) -> UpdateCost:
    """Returns the optimizer's costs. Without the loss's `terms` it gives only the state, and needs no `device_mesh`."""
    units: dict[Unit, list[object]] = {}
    for path, tensor in plan.tensors.items():
        kind = re.sub(r"\d+", "", path), tensor.shape, tensor.optimizer, tensor.trainable
        units.setdefault(tensor.readers, []).append(kind)
    first = {tuple(kinds): unit for unit, kinds in reversed(units.items())}
    like = {unit: first[tuple(kinds)] for unit, kinds in units.items()}
    tensors = {
        path: replace(
            _on_one_stage(plan, each), trainable=each.trainable and is_first, is_tracked=each.is_tracked and is_first
        )
        for path, each in plan.tensors.items()
        for is_first in [like[each.readers] == each.readers]
    }
    sample = replace(plan.traced_on_host(), mesh=replace(plan.mesh, pp=1), tensors=tensors)
    where = RankPlace(sample.mesh, sample.mesh.coordinates(0), sample.backend, lambda _, order: device_mesh(order))
    opt = optimizer_slots(sample, optimizer)
    state = dict.fromkeys((*units, ()), 0)
    for slot in tree.leaves(opt):
        state[slot.unit] += prod(where.box(slot).sizes) * slot.dtype.itemsize
    state |= {unit: state[like[unit]] for unit in units}
    if terms is None:
        return UpdateCost(state)
    program = compile_update(sample, optimizer, opt, terms, where, writes_copies=False)
    meshes = filter(None, map(device_mesh, {nesting(each.optimizer) for each in tensors.values()}))
    axes = {str(mesh.get_group(axis).group_name): axis for mesh in meshes for axis in mesh.mesh_dim_names or ()}
    work: dict[Unit, list[GraphCost]] = {unit: [] for unit in state}
    for unit, graph in _graphs_with_units(program):
        work[unit].append(graph_cost(graph, axes, fused))
    return UpdateCost(
        state, work | {unit: work[like[unit]] for unit in units}, [len(p.sums) for p in program.phases if p.sums]
    )


def scratch_per_element(plan: Plan, program: TreeProgram, fused: bool) -> dict[Unit, float]:
    """Returns the bytes of temporaries that a traced update holds for each element that it trains, by unit.

    That is much the same in any layout and precision, which then need no trace of their own.
    """
    elements = _trained_elements(plan)
    scratch: dict[Unit, float] = {}
    # Equal pieces share their nodes.
    peaks: dict[fx.Graph, int] = {}
    for unit, graph in _graphs_with_units(program):
        if graph.nodes not in peaks:
            peaks[graph.nodes] = graph_cost(graph, {}, fused).peak
        if elements[unit]:
            scratch[unit] = max(scratch.get(unit, 0), peaks[graph.nodes] / elements[unit])
    return scratch


def with_scratch(cost: UpdateCost, plan: Plan, scratch: Mapping[Unit, float]) -> UpdateCost:
    """Returns `cost` with the update's temporaries, as `scratch_per_element` found them for some plan."""
    elements = _trained_elements(plan)
    work = {unit: [GraphCost(peak=round(nbytes * elements[unit]))] for unit, nbytes in scratch.items()}
    return replace(cost, work=work)


def _trained_elements(plan: Plan) -> Counter[Unit]:
    elements: Counter[Unit] = Counter()
    for path, tensor in plan.tensors.items():
        if tensor.trainable:
            elements[tensor.readers] += plan.numel((path,), "optimizer")
    return elements


def _graphs_with_units(program: TreeProgram) -> Iterator[tuple[Unit, Graph]]:
    slots = tree.flatten(program.outputs)
    for phase in program.phases:
        for graph in phase.units:
            paths = [re.sub(r"^grads", "params", name) for group, name in graph.reads if group == "tensors"]
            units = [slots[path].unit for path in paths if path in slots]
            yield units[0] if units else (), graph


def _on_one_stage(plan: Plan, tensor: TensorPlan) -> TensorPlan:
    """Returns a tensor as a pipeline of one stage would have it, which for a shared head is one part of it."""
    if tensor.storage == (storage := without(tensor.storage, "pp")):
        return replace(tensor, owners=(0,))
    first, *rest = tensor.shape
    part = Param(**dict(zip(tensor.param.axes, (-(-first // plan.mesh.pp), *rest), strict=True)))
    return replace(tensor, owners=(0,), param=part, storage=storage, optimizer=without(tensor.optimizer, "pp"))
