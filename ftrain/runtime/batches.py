"""From the batch that a user gives to the checked rows and positions that this rank works on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftrain.backends import Backend, find_backend
from ftrain.backends.tables import Table
from ftrain.compiler.lowering import IdRange
from ftrain.compiler.treewise import placements
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import IGNORED
from ftrain.core.placements import as_dtensor, local
from ftrain.core.tree import Tree
from ftrain.plan.mesh import AXES, Mesh
from ftrain.plan.plan import Plan
from ftrain.runtime.hosts import hosts
from ftrain.runtime.world import World, join

_ROWS = (("dp", "fsdp"),)


@dataclass(frozen=True)
class Share:
    """A rank's rows of the global batch, with all their positions."""

    tensors: Tree[Tensor]
    rows: range
    microbatches: int

    @property
    def microbatch(self) -> int:
        """The number of rows in one microbatch."""
        return len(self.rows) // self.microbatches


def place(rows: Tree[Tensor], mesh: Mesh, device: str | Backend = "auto") -> Tree[Tensor]:
    """Makes a global batch from each rank's own rows, so that no rank has to read them all.

    Args:
        rows: A tree of tensors with this rank's rows. Ranks with one `data_rank` give the same.
        mesh: The step's mesh.
        device: The step's device.

    Returns:
        A tree of DTensors, `mesh.data_ranks` times as long, that a step takes as a batch.
    """
    return place_on(join(mesh, find_backend(device)), rows)


def place_on(world: World, rows: Tree[Tensor]) -> Tree[Tensor]:
    """Does what `place` does, in a world that is already joined."""
    mesh = world.mesh
    every = world.device_mesh(tuple(range(mesh.pp)), AXES)
    if every is None or not tree.leaves(rows):
        return rows

    def placed(x: Tensor) -> Tensor:
        return as_dtensor(x, every, placements(_ROWS, every), (len(x) * mesh.data_ranks, *x.shape[1:]))

    return tree.map(placed, as_tensors(rows))


def data_rank(mesh: Mesh, device: str | Backend = "auto") -> int:
    """Tells which share of each batch this rank should read, for `ft.place`.

    Args:
        mesh: The step's mesh.
        device: The step's device.

    Returns:
        An index from 0 to `mesh.data_ranks - 1`. Ranks that differ only in tp, cp or pp get the same one.
    """
    coordinates = join(mesh, find_backend(device)).place
    return coordinates["dp"] * mesh.fsdp + coordinates["fsdp"]


def as_tensors(batch: Tree) -> Tree[Tensor]:
    """Returns the batch with arrays as tensors, and integers other than uint8 as int64. Raises for other leaves."""

    def tensor(path: str, x: object) -> Tensor:
        if not isinstance(x, Tensor | np.ndarray) or x.ndim == 0:
            raise UserError(
                f"The batch's {path or 'value'} is a {type(x).__name__}. "
                "Make it a tensor whose first dimension is the rows, or leave it out."
            )
        x = torch.tensor(x) if isinstance(x, np.ndarray) else x
        return x if x.dtype.is_floating_point or x.dtype in (torch.bool, torch.uint8) else x.long()

    if not tree.leaves(batch):
        raise UserError("The batch is empty. Give a tree of tensors whose first dimension is the rows.")
    return tree.map_with_path(tensor, batch)


def take_share(plan: Plan, world: World, batch: Tree[Tensor]) -> Share:
    """Returns this rank's rows of a global batch. Raises if the rows or the positions do not divide among the ranks."""
    lengths = {path: len(x) for path, x in tree.flatten(batch).items()}
    if len(set(lengths.values())) != 1:
        raise UserError(f"The batch's tensors must all have the same number of rows, but they have {lengths}.")
    total = max(lengths.values())
    microbatches, _ = plan.split(total)
    (mine,) = plan.mesh.box([total], _ROWS, world.place).slices

    for x, dim in zip(tree.leaves(batch), plan.model.sequence_dims(batch), strict=True):
        if dim is not None:
            plan.spans(x.shape[dim], 0)

    def share(x: Tensor) -> Tensor:
        if not isinstance(x, DTensor):
            return x[mine]
        every = world.device_mesh(tuple(range(plan.mesh.pp)), AXES)
        ours = every is not None and x.device_mesh == every and list(x.placements) == placements(_ROWS, every)
        return local(x) if ours else x.full_tensor()[mine]

    return Share(tree.map(share, batch), range(mine.start, mine.stop), microbatches)


def own_positions(plan: Plan, world: World, share: Share) -> list[Tensor]:
    """Returns the share's tensors, cut down to this cp rank's positions."""

    def cut(x: Tensor, dim: int | None) -> Tensor:
        if plan.mesh.cp > 1 and dim is not None:
            x = torch.cat([x.narrow(dim, s.start, len(s)) for s in plan.spans(x.shape[dim], world.place["cp"])], dim)
        return x.contiguous()

    return list(map(cut, tree.leaves(share.tensors), plan.model.sequence_dims(share.tensors)))


def tabulate(table: Table, values: Tensor, counts: np.ndarray) -> Tensor | None:
    """Returns the table of each microbatch of `values`, and fills in `counts`. Returns None if one has no table."""
    parts = values.numpy(force=True).reshape(len(counts), -1, *values.shape[1:])
    entries = torch.empty(len(counts), *table.shape(parts.shape[1:]), dtype=table.dtype)
    for number, (own, part) in enumerate(zip(entries.numpy(), parts, strict=True)):
        if (count := table.fill(own, part)) is None:
            return None
        counts[number] = count
    return entries


def check_ids(batch: Tree[Tensor], ranges: Iterable[tuple[int, IdRange]]) -> None:
    """Raises if one of the batch's tensors holds an id outside its range."""
    named = list(tree.flatten(batch).items())
    for index, allowed in ranges:
        path, ids = named[index][0], local(named[index][1]).numpy(force=True)
        wrong = ((ids < 0) | (ids >= allowed.limit)) & ((ids != IGNORED) | (not allowed.may_be_ignored))
        if wrong.any():
            raise UserError(
                f"The batch's {path} holds the id {int(ids[wrong][0])}, but the model knows ids 0 to "
                f"{allowed.limit - 1}. Use the model's own tokenizer, or a larger vocabulary."
            )


def check_same_on_all_ranks(batch: Tree[Tensor]) -> None:
    digest = xxhash.xxh3_64()
    for x in tree.leaves(batch):
        digest.update(repr(x.shape).encode())
        if not isinstance(x, DTensor):
            digest.update(x.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    if sum(hosts().largest(digest.intdigest(), -digest.intdigest())):
        raise UserError(
            "The ranks gave step() different batches. Give each the whole global batch, or "
            "turn each rank's own rows into one with ft.place(rows, mesh)."
        )
