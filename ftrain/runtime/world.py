"""This process's place among the ranks: its device, its coordinates and its process groups."""

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ftrain.compiler.kernels.collectives import Group
from ftrain.compiler.mesh import AXES, NESTING, Mesh
from ftrain.compiler.tensor_parallel import as_dtensor
from ftrain.compiler.treewise import Slot, Where, placements
from ftrain.compiler.tuning import tuning_for
from ftrain.core.errors import UserError
from ftrain.core.torch_internals import set_timeout
from ftrain.runtime.host import share_cores

TIMEOUT_SECONDS = 1800.0

Result = TypeVar("Result")


def device_type(name: str = "auto") -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no collectives, and no int64 arithmetic to rely on.
    found = accelerator.type if accelerator and accelerator.type != "mps" else "cpu"
    if name not in ("auto", "cpu", found):
        raise UserError(f'There is no {name!r} device here. Use device = "auto", which finds {found!r}.')
    return found if name == "auto" else name


def device_count(kind: str) -> int:
    return 1 if kind == "cpu" else torch.accelerator.device_count()


def started_ranks() -> int | None:
    """How many ranks a launcher has started, if one has."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK"} <= os.environ.keys() else None


def join(mesh: Mesh, kind: str, timeout: float = TIMEOUT_SECONDS) -> "World":
    """The world of `mesh`. The first call with more than one rank starts torch's process group."""
    if kind != "cpu" and "LOCAL_RANK" in os.environ:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % device_count(kind))
    if mesh.size == 1:
        return World(mesh, kind, timeout)
    if (ranks := started_ranks()) != mesh.size:
        raise UserError(
            f"The mesh {mesh} needs {mesh.size} ranks, but {ranks or 1} started. "
            f"Start {mesh.size} (`torchrun --nproc-per-node {mesh.size}`), or change the mesh."
        )
    if not dist.is_initialized():
        start_process_group("env://", kind, timeout)
        atexit.register(leave)
    if kind == "cpu":
        share_cores()
    return _shared_world(mesh, kind, timeout, dist.group.WORLD)


def start_process_group(meeting: str, kind: str, timeout: float) -> None:
    # Joining has its own, generous limit: ranks reach it at very different times.
    store, rank, size = next(dist.rendezvous(meeting, timeout=timedelta(seconds=max(timeout, TIMEOUT_SECONDS))))
    # torchrun keeps its store through a restart, and the dead ranks' addresses with it.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    assert dist.group.WORLD is not None
    set_timeout(dist.group.WORLD, timedelta(seconds=timeout))


def from_rank_zero(mesh: Mesh, work: Callable[[], Result]) -> Result:
    """What `work` gives on rank 0, on every rank; likewise if it finds the user's input wrong."""
    if mesh.size == 1:
        return work()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [work()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def leave() -> None:
    _shared_world.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _shared_world(mesh: Mesh, kind: str, timeout: float, group: object) -> "World":
    return World(mesh, kind, timeout)


class World:
    def __init__(self, mesh: Mesh, kind: str, timeout: float) -> None:
        self.mesh, self.timeout = mesh, timedelta(seconds=timeout)
        self.device = torch.device(kind if kind == "cpu" else f"{kind}:{torch.accelerator.current_device_index()}")
        self.rank = dist.get_rank() if mesh.size > 1 else 0
        self.place = mesh.coordinates(self.rank)
        self.ranks = torch.arange(mesh.size).view([mesh[axis] for axis in AXES])
        self.where = Where(mesh, self.place, kind, self.device_mesh, tuning_for(kind).swaps)
        self._meshes: dict[tuple[tuple[int, ...], tuple[str, ...]], DeviceMesh] = {}
        self.form((stage,) for stage in range(mesh.pp))

    def form(self, owners: Iterable[tuple[int, ...]]) -> None:
        """Making a mesh is a collective, so all ranks make all of them, in one order."""
        for each in sorted(set(owners)):
            self.device_mesh(each)

    def device_mesh(self, owners: tuple[int, ...], order: tuple[str, ...] = NESTING) -> DeviceMesh | None:
        """The ranks at these pp coordinates, with the axes that are longer than 1."""
        if self.mesh.size > 1 and (owners, order) not in self._meshes:
            names = tuple(axis for axis in order if self.mesh[axis] > 1)
            ranks = self.ranks[list(owners)].permute([AXES.index(axis) for axis in order])
            shape = [len(owners) if axis == "pp" else self.mesh[axis] for axis in names]
            mesh = DeviceMesh(self.device.type, ranks.reshape(shape).contiguous(), mesh_dim_names=names)
            if mesh.get_coordinate() is not None:
                for group in mesh.get_all_groups():
                    set_timeout(group, self.timeout)
            self._meshes[owners, order] = mesh
        return self._meshes.get((owners, order))

    def along(self, axis: str) -> DeviceMesh | None:
        """The ranks that differ from this one in `axis` alone; None if there are no others."""
        stage = self.device_mesh((self.place["pp"],))
        return stage[axis] if stage and self.mesh[axis] > 1 else None

    def group(self, axis: str | None = None, owners: tuple[int, ...] | None = None) -> Group:
        """The ranks along `axis`, or all of them."""
        mesh = self.device_mesh(owners or (self.place["pp"],))
        assert mesh is not None and dist.group.WORLD is not None
        group = mesh.get_group(axis) if axis else dist.group.WORLD
        return Group(group.group_name, group.size(), self.where.swaps)

    def wait(self, transfers: Iterable[Any]) -> None:
        """gloo's sends and receives ignore their group's timeout. With NCCL, one given here would block the host."""
        for each in transfers:
            each.wait(*[self.timeout] * (self.device.type == "cpu"))

    def rank_at(self, pp: int) -> int:
        return self.rank + (pp - self.place["pp"]) * (self.mesh.size // self.mesh.pp)

    def holds(self, slot: Slot) -> bool:
        return not slot.unit or self.place["pp"] in slot.owners

    def empty(self, slot: Slot) -> Tensor:
        """This rank's part of `slot`, unfilled."""
        sizes = self.where.box(slot).sizes if self.holds(slot) else (0,)
        return torch.empty(sizes, dtype=slot.dtype, device=self.device)

    def placed(self, part: Tensor, slot: Slot) -> Tensor:
        mesh = self.device_mesh(slot.owners) if slot.unit else None
        return as_dtensor(part, mesh, placements(slot.layout, mesh), slot.shape) if mesh else part


def local(x: Tensor) -> Tensor:
    return x.to_local() if isinstance(x, DTensor) else x
