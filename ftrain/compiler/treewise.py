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
    "sums" named by `sums`, or in the last phase writes its results into "tensors".
    """

    shared: Graph
    scalars: Sequence[int]
    units: Sequence[Graph]
    sums: Sequence[int]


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
        return [name for graph in self.phases[-1].units for group, name in graph.reads if group == "rounding"]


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
    rounds = defaultdict(list)
    for node in ancestors(results.values()):
        if str(node.target) == _TREE_SUM:
            rounds[cutter.sums_before[node]].append(node)
    phases = [cutter.summing(rounds[number]) for number in sorted(rounds)]
    shared = {path: traced.order[node] for path, node in results.items() if not slots[path].unit}
    return TreeProgram(outputs, [*phases, cutter.writing(results)], shared)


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

    def summing(self, sums: Sequence[fx.Node]) -> Phase:
        """Returns the phase that computes this rank's partial sums of these tree-wide sums."""
        terms: dict[Unit, list[tuple[int, fx.Node]]] = defaultdict(list)
        for number, node in enumerate(sums):
            for term in node.args[0]:  # type: ignore[union-attr]
                terms[self.unit[term]].append((number, term))  # type: ignore[index, arg-type]

        scalars: dict[fx.Node, None] = {}
        graphs = []
        for unit, numbered in terms.items():
            numbers = [number for number, _ in numbered]

            def finish(
                results: list[Tensor], _: Sequence[Tensor], unit: Unit = unit, numbers: list[int] = numbers
            ) -> list[Tensor]:
                shares = [self._share(result, unit) for result in results]
                zero = torch.zeros((), device=self.where.device)
                mine = [[s for s, n in zip(shares, numbers, strict=True) if n == i] for i in range(len(sums))]
                return [torch.stack([sum(each, zero) for each in mine])]

            if self._is_here(unit):
                logical = self._extract([term for _, term in numbered], scalars)
                graphs.append(self._lower(logical, unit, (), finish, (len(sums), *numbers)))
        return self._phase(scalars, graphs, [self.traced.order[node] for node in sums])

    def writing(self, results: Mapping[str, fx.Node]) -> Phase:
        """Returns the last phase, which writes the results in place."""
        by_unit = defaultdict(list)
        for path in results:
            by_unit[self.slots[path].unit].append(path)
        scalars = dict.fromkeys(results[path] for path in by_unit.pop((), []))
        graphs = []
        for unit, paths in by_unit.items():
            slots = [self.slots[path] for path in paths]

            def finish(found: list[Tensor], extra: Sequence[Tensor], slots: list[Slot] = slots) -> list[Tensor]:
                *targets, key = extra
                values = [self._stored(*each, key, n) for n, each in enumerate(zip(found, slots, strict=True))]
                for target, new in zip(targets, values, strict=True):
                    target.copy_(new)
                return []

            if self._is_here(unit):
                logical = self._extract([results[path] for path in paths], scalars)
                extra = (*(("tensors", path) for path in paths), ("rounding", unit))
                graphs.append(self._lower(logical, unit, extra, finish, ()))
        return self._phase(scalars, graphs, [])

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

    def _phase(self, scalars: Mapping[fx.Node, None], graphs: Sequence[Graph], sums: Sequence[int]) -> Phase:
        shared = self.traced.extract(list(scalars), self._given)
        return Phase(shared, [self.traced.order[node] for node in scalars], graphs, sums)

    def _lower(
        self,
        logical: Graph,
        unit: Unit,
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
