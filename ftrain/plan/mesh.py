"""The mesh as plain numbers, and how a tensor is laid out on it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from math import prod

from ftrain.core.box import Box
from ftrain.core.errors import UserError

AXES = ("pp", "dp", "fsdp", "cp", "tp")
"""The mesh axes in the order that numbers the ranks. tp communicates most, so it joins neighbouring ranks."""

NESTING = ("pp", "fsdp", "cp", "dp", "tp")
"""The order in which axes cut one dimension: ZeRO-1's dp cuts a shard that fsdp has made."""

EXPERT_NESTING = ("pp", "ep", "efsdp", "cp", "dp", "tp")
"""The same for a tensor that ep splits. It sees fsdp as two axes: ep, and efsdp, the ranks that hold equal experts."""

MAX_RANKS = 1 << 20

Layout = tuple[tuple[str, ...], ...]
"""For each dimension of a tensor, the mesh axes that split it, outermost first."""


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The number of ranks along each parallel axis, as plain data. `ft.mesh` makes one, and fills in an axis of -1.

    Args:
        pp: Pipeline parallelism, which splits the chain of pieces into stages.
        dp: Data parallelism, which splits the batch's rows and replicates the weights.
        fsdp: Fully sharded data parallelism, which splits the rows, weights, gradients and optimizer state.
        cp: Context parallelism, which splits the positions of each row.
        tp: Tensor parallelism, which splits heads, feed-forward units and the vocabulary.
        ep: Expert parallelism: of the fsdp ranks, this many share the experts out. It adds no ranks.
    """

    pp: int = 1
    dp: int = 1
    fsdp: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        sizes = asdict(self)
        if not isinstance(ep := sizes.pop("ep"), int) or ep < 1:
            raise UserError(f"mesh.ep is {ep!r}. Give a positive integer.")
        for axis, size in sizes.items():
            if not isinstance(size, int) or (size < 1 and size != -1):
                raise UserError(f"mesh.{axis} is {size!r}. Give a positive integer, or -1 for the rest.")
        if list(sizes.values()).count(-1) > 1:
            raise UserError("Only one mesh axis can be -1. Give the others their sizes.")
        if abs(self.size) > MAX_RANKS:
            raise UserError(f"The mesh {self} is past the limit of {MAX_RANKS:,} ranks.")

    def __getitem__(self, axis: str) -> int:
        return getattr(self, axis)

    def __str__(self) -> str:
        axes = " x ".join(f"{axis} {self[axis]}" for axis in AXES if self[axis] != 1) or "one process"
        return f"{axes} with ep {self.ep}" if self.ep > 1 else axes

    @property
    def efsdp(self) -> int:
        return self.fsdp // self.ep

    @property
    def size(self) -> int:
        return prod(self[axis] for axis in AXES)

    @property
    def data_ranks(self) -> int:
        """The number of shares into which the batch's rows are split."""
        return self.dp * self.fsdp

    def over(self, devices: int) -> "Mesh":
        """Returns this mesh with its -1 axis sized to use `devices`, or 1 if the other axes already need more."""
        rest = {axis: max(1, devices // -self.size) for axis in AXES if self[axis] == -1}
        return replace(self, **rest)

    def coordinates(self, rank: int) -> dict[str, int]:
        """Returns a rank's index along each axis."""
        place = {}
        for axis in reversed(AXES):
            rank, place[axis] = divmod(rank, self[axis])
        place["efsdp"], place["ep"] = divmod(place["fsdp"], self.ep)
        return place

    def stride(self, axis: str) -> int:
        """Returns how far apart the numbers of two ranks are that are neighbours along `axis`."""
        if axis in ("ep", "efsdp"):
            return self.stride("fsdp") * (self.ep if axis == "efsdp" else 1)
        return prod(self[each] for each in AXES[AXES.index(axis) + 1 :])

    def box(self, shape: Sequence[int], layout: Layout, place: Mapping[str, int]) -> Box:
        """Returns the shard of a tensor that the rank at the coordinates `place` holds."""
        box = Box.whole(shape)
        for dim, axes in enumerate(layout):
            for axis in axes:
                box = box.chunk(dim, self[axis], place[axis])
        return box


@cache
def split_dim(layout: Layout, axis: str) -> int | None:
    """Returns the dimension that the mesh axis `axis` splits, or None."""
    return next((dim for dim, axes in enumerate(layout) if axis in axes), None)


def nesting(layout: Layout) -> tuple[str, ...]:
    """Returns the mesh axes as a tensor in this layout sees them."""
    return NESTING if split_dim(layout, "ep") is None else EXPERT_NESTING


def without(layout: Layout, *dropped: str) -> Layout:
    """Returns `layout` as it is after an all-gather over the `dropped` axes."""
    return tuple(tuple(axis for axis in axes if axis not in dropped) for axes in layout)
