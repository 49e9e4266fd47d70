"""Cuts a function of whole parameter trees into one small graph for each piece's tensors.

The function is traced once on logical tensors. Between tree-wide sums, each tensor's work depends only
on its own piece and on scalars, so it can run where the piece lives, and equal pieces share a graph.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import torch
from torch import Tensor, fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

from ftrain.backends import Backend
from ftrain.compiler.graph import Graph, Source, Trace, trace
from ftrain.compiler.shared_work import run_sharing
from ftrain.core import keys, tree
from ftrain.core.box import Box
from ftrain.core.errors import UserError
from ftrain.core.nodes import ancestors, value
from ftrain.core.placements import as_dtensor
from ftrain.core.tree import Tree
from ftrain.plan.mesh import Layout, Mesh, nesting, split_dim

Unit = tuple[int, ...]
"""A group of tensors, named by the pieces that read them. The empty unit is for what every rank holds in full."""

_TREE_SUM = "ftrain.add_up.default"


@dataclass(frozen=True)
class Slot:
    """The shape, dtype, layout and pp coordinates of one tensor that the optimizer reads or writes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout = ()
    owners: tuple[int, ...] = ()
    unit: Unit = field(default=(), compare=False)


@dataclass(frozen=True)
class Phase:
    """The work of a TreeProgram between two rounds of tree-wide sums.

    `shared` computes the "scalars" named by `scalars`. Each of `units` then returns this rank's partial sums of the
    "sums" named by `sums`, from number `firsts` on. In one phase, they also write their results into "tensors".
    """

    shared: Graph
    scalars: Sequence[int]
    units: Sequence[Graph]
    sums: Sequence[int]
    firsts: Sequence[int]


@dataclass(frozen=True)
class TreeProgram:
    """A function of parameter trees, compiled into phases of graphs over this rank's shards."""

    outputs: dict[str, Tree]
    phases: Sequence[Phase]
    shared_outputs: Mapping[str, int]
    """For each result that every rank holds, its name among the last phase's scalars."""

    @cached_property
    def rounded_units(self) -> list[Unit]:
        """The units whose graphs read a key for stochastic rounding."""
        return [
            name for phase in self.phases for graph in phase.units for group, name in graph.reads if group == "rounding"
        ]


@dataclass(frozen=True)
class RankPlace:
    """A rank's coordinates on the mesh, with its backend and its device meshes."""

    mesh: Mesh
    place: Mapping[str, int]
    backend: Backend
    device_mesh: Callable[[tuple[int, ...], tuple[str, ...]], DeviceMesh | None]
    """A function that returns the DeviceMesh of the ranks at some pp coordinates, with its axes in some order."""

    @property
    def device(self) -> str:
        return self.backend.device

    def box(self, slot: Slot) -> Box:
        return self.mesh.box(slot.shape, slot.layout, self.place)


def placements(layout: Layout, mesh: DeviceMesh) -> list[Placement]:
    """Returns the DTensor placements that stand for `layout` on `mesh`."""
    dims = (split_dim(layout, axis) for axis in mesh.mesh_dim_names or ())
    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def compile_treewise(
    fn: Callable[[Tree], Tree], inputs: Tree[Slot], slot_for: Callable[[str, Tensor], Slot], where: RankPlace
) -> TreeProgram:
    """Traces `fn` on a tree like `inputs`, and cuts it into this rank's TreeProgram.

    The program reads "tensors" by path, and each result replaces the tensor at its own path, placed by `slot_for`.
    """
    outputs: dict[str, Tree] = {}

    def flat(*tensors: Tensor) -> list[Tensor]:
        nonlocal outputs
        result = fn(tree.refill(inputs, tensors))
        outputs = tree.map_with_path(slot_for, result)
        return tree.leaves(result)

    given = tree.flatten(inputs)
    traced = trace("The optimizer", flat, [(slot.shape, slot.dtype) for slot in given.values()], where.device)
    slots = given | tree.flatten(outputs)
    cutter = _Cutter(traced, dict(zip(traced.inputs, given, strict=True)), slots, where)
    results = dict(zip(tree.flatten(outputs), traced.outputs, strict=True))
    for path, node in results.items():
        if cutter.unit[node] not in ((), slots[path].unit):
            raise UserError(
                f"The optimizer's {path} is computed from a parameter whose path does not end its own. Build "
                "the state with ft.tree.map over the parameters, and totals with ft.optim.tree_sum."
            )
    written = {path: node for path, node in results.items() if slots[path].unit}
    shared = {path: node for path, node in results.items() if path not in written}
    # A sum that only a report needs is taken while the results are written, which spares a pass over the state.
    every = [node for node in ancestors(results.values()) if str(node.target) == _TREE_SUM]
    needed = set(ancestors([*written.values(), *(term for node in every for term in node.all_input_nodes)]))
    rounds: dict[int, list[fx.Node]] = defaultdict(list)
    reported: list[fx.Node] = []
    for node in sorted(every, key=traced.order.__getitem__):
        (rounds[cutter.sums_before[node]] if node in needed else reported).append(node)
    phases = [cutter.phase(rounds[number]) for number in sorted(rounds)]
    phases.append(cutter.phase(reported, written, [] if reported else list(shared.values())))
    phases += [cutter.phase([], scalars=list(shared.values()))] if reported else []
    return TreeProgram(outputs, phases, {path: traced.order[node] for path, node in shared.items()})


class _Cutter:
    """The builder of a TreeProgram's phases, which gives each node of a trace its unit and its phase."""

    def __init__(
        self, traced: Trace, paths: Mapping[fx.Node, str], slots: Mapping[str, Slot], where: RankPlace
    ) -> None:
        self.traced, self.paths, self.slots, self.where = traced, paths, slots, where
        self.owners = {slot.unit: slot.owners for slot in slots.values()}
        self.lowered: dict[Hashable, Graph] = {}
        self.unit: dict[fx.Node, Unit] = {}
        self.sums_before: dict[fx.Node, int] = {}
        for node in traced.nodes[:-1]:
            is_sum = str(node.target) == _TREE_SUM
            self.sums_before[node] = is_sum + max((self.sums_before[n] for n in node.all_input_nodes), default=0)
            units = {slots[paths[node]].unit} if node in paths else {self.unit[n] for n in node.all_input_nodes}
            units = set() if is_sum else units - {()}
            if len(units) > 1:
                raise UserError(
                    "The optimizer combines tensors of different pieces, which may lie on different ranks. "
                    "Take tree-wide totals with ft.optim.tree_sum."
                )
            self.unit[node] = units.pop() if units else ()

    def phase(
        self, sums: Sequence[fx.Node], written: Mapping[str, fx.Node] | None = None, scalars: Sequence[fx.Node] = ()
    ) -> Phase:
        """Returns the phase that computes `scalars` and this rank's part of `sums`, and writes results in place."""
        terms: dict[Unit, list[tuple[int, fx.Node]]] = defaultdict(list)
        results: dict[Unit, dict[str, fx.Node]] = defaultdict(dict)
        for number, node in enumerate(sums):
            for term in node.args[0]:  # type: ignore[union-attr]
                terms[self.unit[term]].append((number, term))  # type: ignore[index, arg-type]
        for path, node in (written or {}).items():
            results[self.slots[path].unit][path] = node
        read, units = dict.fromkeys(scalars), [unit for unit in terms | results if self._is_here(unit)]
        graphs = [self._unit_graph(unit, terms[unit], results[unit], read) for unit in units]
        shared, order = self.traced.extract(list(read), self._given), self.traced.order
        firsts = [terms[unit][0][0] if terms[unit] else 0 for unit in units]
        return Phase(shared, [order[node] for node in read], graphs, [order[node] for node in sums], firsts)

    def _unit_graph(
        self, unit: Unit, terms: Sequence[tuple[int, fx.Node]], written: Mapping[str, fx.Node],
        scalars: dict[fx.Node, None],
    ) -> Graph:  # fmt: skip
        # Sums are counted from the unit's first, so that equal pieces share a graph.
        numbers, slots = [number - terms[0][0] for number, _ in terms], [self.slots[path] for path in written]

        def finish(found: list[Tensor], extra: Sequence[Tensor]) -> list[Tensor]:
            shares = [self._share(term, unit) for term in found[len(slots) :]]
            zero, count = torch.zeros((), device=self.where.device), max(numbers, default=-1) + 1
            sums = [sum((s for s, n in zip(shares, numbers, strict=True) if n == i), zero) for i in range(count)]
            stacked = [torch.stack(sums)] if sums else []
            values = [self._stored(*each, extra[-1], n) for n, each in enumerate(zip(found, slots, strict=False))]
            for target, new in zip(extra, values, strict=False):
                target.copy_(new)
            return stacked

        logical = self._extract([*written.values(), *(term for _, term in terms)], scalars)
        extra = [*(("tensors", path) for path in written), ("rounding", unit)] if written else []
        return self._lower(logical, extra, finish, tuple(numbers))

    def _is_here(self, unit: Unit) -> bool:
        return not unit or self.where.place["pp"] in self.owners[unit]

    def _given(self, node: fx.Node) -> Source | None:
        if str(node.target) == _TREE_SUM:
            return "sums", self.traced.order[node]
        return ("tensors", self.paths[node]) if node in self.paths else None

    def _extract(self, outputs: Sequence[fx.Node], scalars: dict[fx.Node, None]) -> Graph:
        def source(node: fx.Node) -> Source | None:
            if not self.unit[node] and isinstance(value(node), Tensor) and value(node).ndim == 0:
                scalars[node] = None
                return "scalars", self.traced.order[node]
            return self._given(node)

        return self.traced.extract(outputs, source)

    def _lower(
        self,
        logical: Graph,
        extra: Sequence[Source],
        finish: Callable[..., list[Tensor]],
        kind: Hashable,
    ) -> Graph:
        """Runs `logical` on DTensors, which adds what collectives it needs, and records the local work."""
        reads = list(dict.fromkeys([*logical.reads, *extra]))
        dtypes = {read: value(node).dtype for read, node in zip(logical.reads, logical.nodes.nodes, strict=False)}
        slots = [
            self.slots[name] if group == "tensors" else Slot((), dtypes.get((group, name), torch.int64))
            for group, name in reads
        ]
        extras = tuple(map(reads.index, extra))
        identity = (logical.signature, *slots, extras, kind)
        if identity not in self.lowered:
            # A tensor without a layout stays plain, and so combines with those on either view of the mesh.
            meshes = [self.where.device_mesh(s.owners, nesting(s.layout)) if s.layout else None for s in slots]

            def local_work(*local: Tensor) -> list[Tensor]:
                arguments = [
                    as_dtensor(x, mesh, placements(slot.layout, mesh), slot.shape) if mesh else x
                    for x, slot, mesh in zip(local[: len(logical.reads)], slots, meshes, strict=False)
                ]
                with implicit_replication():
                    return finish(run_sharing(logical, arguments), [local[index] for index in extras])

            examples = [(self.where.box(slot).sizes, slot.dtype) for slot in slots]
            traced = trace(
                "The optimizer",
                local_work,
                examples,
                self.where.device,
                self.where.backend.decompositions(compiled=False),
                keep_mutation=True,
            )
            position = {node: ("", index) for index, node in enumerate(traced.inputs)}
            writes = [node for node in traced.nodes if node.target is torch.ops.aten.copy_.default]
            self.lowered[identity] = traced.extract(traced.outputs, position.get, writes)
        lowered = self.lowered[identity]
        return replace(lowered, reads=tuple(reads[index] for _, index in lowered.reads))

    def _share(self, term: Tensor, unit: Unit) -> Tensor:
        """Returns this rank's partial sum of `term`, scaled so that an all-reduce over all ranks counts it once."""
        if not isinstance(term, DTensor):
            mesh = self.where.mesh
            return term / (mesh.size // mesh.pp * (len(self.owners[unit]) if unit else mesh.pp))
        summed = [getattr(each, "reduce_op", None) == "sum" for each in term.placements]
        kept = [each if is_sum else Replicate() for each, is_sum in zip(term.placements, summed, strict=True)]
        copies = prod(size for size, is_sum in zip(term.device_mesh.shape, summed, strict=True) if not is_sum)
        return term.redistribute(placements=kept).to_local() / copies

    def _stored(self, result: Tensor, slot: Slot, key: Tensor, number: int) -> Tensor:
        box = self.where.box(slot)
        if isinstance(result, DTensor):
            local = result.redistribute(placements=placements(slot.layout, result.device_mesh)).to_local()
        else:
            local = result[box.slices]
        if slot.dtype != torch.bfloat16 or local.dtype != torch.float32:
            return local
        # Stochastic rounding: random bits go below bf16's last place, and are then cut off.
        noise = (keys.fold(keys.fold(key, number), box.indices(slot.shape, key.device)) & 0xFFFF).to(torch.int32)
        return ((local.view(torch.int32) + noise) & -0x10000).view(torch.float32)
