"""This process's place among the ranks: its device, its coordinates and its process groups."""

import atexit
import os
from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ftrain.backends import Backend
from ftrain.backends.collectives import Group
from ftrain.compiler.treewise import RankPlace, Slot, placements
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.placements import as_dtensor
from ftrain.core.torch_internals import set_timeout
from ftrain.core.tree import Tree
from ftrain.plan.mesh import EXPERT_NESTING, NESTING, Mesh, nesting
from ftrain.runtime import rendezvous
from ftrain.runtime.hosts import LAZY_GLOO, TIMEOUT_SECONDS, Hosts, forget_hosts, hosts
from ftrain.runtime.kernel_guard import KernelGuard

_started: dict[object, Backend] = {}


def started_ranks() -> int | None:
    """Returns the number of ranks that a launcher has started, or None without a launcher."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK"} <= os.environ.keys() else None


def join(mesh: Mesh, backend: Backend, timeout: float = TIMEOUT_SECONDS) -> "World":
    """Returns this rank's World for `mesh`. The first call with more than one rank starts torch's process group."""
    if mesh.size == 1:
        return World(mesh, backend, timeout)
    if (ranks := started_ranks()) != mesh.size:
        raise UserError(
            f"The mesh {mesh} needs {mesh.size} ranks, but {ranks or 1} started. "
            f"Start {mesh.size} (`torchrun --nproc-per-node {mesh.size}`), or change the mesh."
        )
    if not dist.is_initialized():
        start_process_group("env://", backend, timeout)
        atexit.register(leave)
    hosts().timeout = timedelta(seconds=timeout)
    return _shared_world(mesh, backend, timeout, dist.group.WORLD)


def start_process_group(place: str, backend: Backend, timeout: float) -> None:
    _take_device(backend)
    rendezvous.choose_interface()
    if not backend.is_host:
        # gloo would connect every pair of ranks in every group, and here it carries no tensors.
        os.environ.update(LAZY_GLOO)
    # Joining has its own, generous limit: ranks reach it at very different times.
    store, rank, size = rendezvous.meet(place, max(timeout, TIMEOUT_SECONDS))
    dist.init_process_group(backend.transport(), store=store, rank=rank, world_size=size)
    assert dist.group.WORLD is not None
    set_timeout(dist.group.WORLD, timedelta(seconds=timeout))
    _started[dist.group.WORLD] = backend


def started_the_group() -> bool:
    """Returns whether ftrain started torch's process group, and so is the one to end it."""
    return dist.group.WORLD in _started


def _take_device(backend: Backend) -> torch.device:
    return backend.take_device(int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None)


def leave() -> None:
    """Frees all CUDA graphs and cached groups, and destroys torch's process group."""
    _shared_world.cache_clear()
    forget_hosts()
    while _started:
        capturer = _started.popitem()[1].capturer()
        if capturer:
            capturer.drop_all()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _shared_world(mesh: Mesh, backend: Backend, timeout: float, group: object) -> "World":
    return World(mesh, backend, timeout)


class World:
    """This rank's device, mesh coordinates and process groups."""

    def __init__(self, mesh: Mesh, backend: Backend, timeout: float) -> None:
        self.mesh, self.timeout = mesh, timedelta(seconds=timeout)
        self.backend, self.device = backend, _take_device(backend)
        self.kernel_guard = KernelGuard(backend, self.device.index)
        self.rank = dist.get_rank() if mesh.size > 1 else 0
        self.place = mesh.coordinates(self.rank)
        self.where = RankPlace(mesh, self.place, backend, self.device_mesh)
        self._meshes: dict[tuple[tuple[int, ...], tuple[str, ...]], DeviceMesh] = {}
        self.form((stage,) for stage in range(mesh.pp))
        if mesh.pp > 1:
            # NCCL takes batched sends between two ranks only once all have met.
            dist.all_reduce(torch.zeros(1, device=self.device))

    @property
    def hosts(self) -> Hosts:
        return hosts(self.mesh.size > 1)

    def form(self, owners: Iterable[tuple[int, ...]]) -> None:
        """Makes the DeviceMesh for each tuple of pp coordinates. That is a collective, so all ranks make them all."""
        for each in sorted(set(owners)):
            for order in (NESTING, EXPERT_NESTING) if self.mesh.ep > 1 else (NESTING,):
                self.device_mesh(each, order)

    def device_mesh(self, owners: tuple[int, ...], order: tuple[str, ...] = NESTING) -> DeviceMesh | None:
        """Returns the DeviceMesh of the ranks at these pp coordinates, without axes of size 1; None in one process."""
        if self.mesh.size > 1 and (owners, order) not in self._meshes:
            names = tuple(axis for axis in order if self.mesh[axis] > 1)
            ranks = torch.arange(self.mesh.size).as_strided(
                [self.mesh[axis] for axis in order], [self.mesh.stride(axis) for axis in order]
            )[list(owners)]
            shape = [len(owners) if axis == "pp" else self.mesh[axis] for axis in names]
            mesh = DeviceMesh(self.device.type, ranks.reshape(shape).contiguous(), mesh_dim_names=names)
            if mesh.get_coordinate() is not None:
                for group in mesh.get_all_groups():
                    set_timeout(group, self.timeout)
            self._meshes[owners, order] = mesh
        return self._meshes.get((owners, order))

    def along(self, axis: str) -> DeviceMesh | None:
        """Returns the DeviceMesh of the ranks that differ from this one in `axis` alone, or None if it is alone."""
        stage = self.device_mesh((self.place["pp"],))
        return stage[axis] if stage and self.mesh[axis] > 1 else None

    def group(self, axis: str | None = None, owners: tuple[int, ...] | None = None) -> Group:
        """Returns the collectives of the ranks along `axis`, or with no axis, of all ranks."""
        mesh = self.device_mesh(owners or (self.place["pp"],), EXPERT_NESTING if axis in ("ep", "efsdp") else NESTING)
        assert mesh is not None and dist.group.WORLD is not None
        group = mesh.get_group(axis) if axis else dist.group.WORLD
        return self.backend.group(group.group_name, group.size())

    def wait(self, transfers: Iterable[Any]) -> None:
        for each in transfers:
            self.backend.wait(each, self.timeout)

    def uploaded(self, tensors: Tree) -> Any:
        """Returns a tree of tensors on the device. The host does not wait for the copies to finish."""
        return tree.map(lambda x: self.backend.pinned(x).to(self.device, non_blocking=True), tensors)

    def rank_at(self, pp: int) -> int:
        """Returns the rank at pp coordinate `pp` whose other coordinates are this rank's."""
        return self.rank + (pp - self.place["pp"]) * (self.mesh.size // self.mesh.pp)

    def holds(self, slot: Slot) -> bool:
        """Returns whether this rank's pipeline stage stores the tensor of `slot`."""
        return not slot.unit or self.place["pp"] in slot.owners

    def empty(self, slot: Slot) -> Tensor:
        """Allocates this rank's shard of `slot`, unfilled. It has no elements if another stage holds the tensor."""
        sizes = self.where.box(slot).sizes if self.holds(slot) else (0,)
        return torch.empty(sizes, dtype=slot.dtype, device=self.device)

    def placed(self, part: Tensor, slot: Slot) -> Tensor:
        """Wraps this rank's shard of `slot` as a DTensor. It stays plain in one process, or if the slot has no unit."""
        mesh = self.device_mesh(slot.owners, nesting(slot.layout)) if slot.unit else None
        return as_dtensor(part, mesh, placements(slot.layout, mesh), slot.shape) if mesh else part
