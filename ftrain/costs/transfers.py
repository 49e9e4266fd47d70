"""The sizes of the collectives that run between graphs, on the rank with the largest shards."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from ftrain.backends.collectives import Group, Wire
from ftrain.costs.graphs import Collective
from ftrain.plan import routes
from ftrain.plan.mesh import Layout
from ftrain.plan.plan import Plan


@dataclass
class Moves:
    collectives: list[Collective] = field(default_factory=list)
    buffers: int = 0
    """The most bytes that one of them holds while under way."""

    def add(self, wire: Wire, axis: str, itemsize: int, cause: str) -> None:
        self.collectives += [Collective(wire.op, axis, wire.sent * itemsize, cause)] * wire.calls
        self.buffers = max(self.buffers, wire.held * itemsize)


class Transfers:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._corner = plan, plan.mesh.coordinates(0)

    def shape(self, path: str, layout: Layout) -> list[int]:
        return list(self.plan.mesh.box(self.plan.tensors[path].shape, layout, self._corner).sizes)

    def numel(self, paths: Iterable[str], layout: str) -> int:
        """`layout` is "storage", "compute" or "optimizer"."""
        return sum(prod(self.shape(path, getattr(self.plan.tensors[path], layout))) for path in paths)

    def stored_bytes(self, paths: Iterable[str]) -> int:
        return sum(self.numel([path], "storage") * self.plan.tensors[path].dtype.itemsize for path in paths)

    def group(self, size: int) -> Group:
        return self.plan.backend.group("", size)

    def gather(self, paths: Sequence[str]) -> Moves:
        moves, shapes = Moves(), self._shapes(paths, "storage")
        for axis, dims in routes.gathers(self.plan, paths):
            wire = self.group(self.plan.mesh[axis]).all_gather_wire(_room(shapes, dims))
            moves.add(wire, axis, self.plan.precision.compute.itemsize, "gather weights")
            for path, dim in dims.items():
                shapes[path][dim] = self.plan.tensors[path].shape[dim]
        return moves

    def reduce(self, paths: Sequence[str], final: bool) -> Moves:
        moves, shapes, mesh = Moves(), self._shapes(paths, "compute"), self.plan.mesh
        for stored in (True, False) if final else (True,):
            for axis, dims in routes.scatters(self.plan, paths, stored):
                for path, dim in dims.items():
                    shapes[path][dim] = -(-shapes[path][dim] // mesh[axis])
                moves.add(self.group(mesh[axis]).reduce_scatter_wire(_room(shapes, dims)), axis, 4, "scatter gradients")
        for axis, whole in routes.sums(self.plan, paths) if final else ():
            moves.add(self.group(mesh[axis]).all_reduce_wire(_room(shapes, whole)), axis, 4, "sum gradients")
        return moves

    def tie(self, paths: Sequence[str]) -> Moves:
        moves = Moves()
        for owners, tied in routes.tied_sums(self.plan, paths):
            wire = self.group(len(owners)).all_reduce_wire(_room(self._shapes(tied, "optimizer"), tied))
            moves.add(wire, "pp", 4, "sum tied gradients")
        return moves

    def share(self, paths: Sequence[str]) -> Moves:
        moves = Moves()
        if dims := routes.shared_updates(self.plan, paths):
            wire = self.group(self.plan.mesh.dp).all_gather_wire(_room(self._shapes(list(dims), "optimizer"), dims))
            moves.add(wire, "dp", self.plan.precision.storage.itemsize, "share ZeRO-1's updates")
        return moves

    def scalars(self, count: int, cause: str) -> Moves:
        moves = Moves()
        if self.plan.mesh.size > 1:
            moves.add(self.group(self.plan.mesh.size).all_reduce_wire(count), "all", 4, cause)
        return moves

    def _shapes(self, paths: Sequence[str], layout: str) -> dict[str, list[int]]:
        return {path: self.shape(path, getattr(self.plan.tensors[path], layout)) for path in paths}


def _room(shapes: Mapping[str, Sequence[int]], paths: Iterable[str]) -> int:
    return sum(routes.room(shapes[path]) for path in paths)
