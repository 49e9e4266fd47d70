"""A Plan's parameters and gradients as a user holds them: trees of tensors, which on a mesh are DTensors."""

from collections.abc import Container, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftrain.compiler.treewise import Slot, placements
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.placements import local
from ftrain.core.tree import Tree
from ftrain.plan.mesh import nesting
from ftrain.plan.plan import Plan
from ftrain.runtime.world import World


class Parameters:
    """The maker of a Plan's trees of parameters and gradients, and their converter to and from local shards."""

    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        self._slots = {
            path: Slot(tensor.shape, tensor.dtype, tensor.storage, tensor.owners, tensor.readers)
            for path, tensor in plan.tensors.items()
        }
        self._held = [path for path, slot in self._slots.items() if world.holds(slot)]
        self._gradient_slots = {
            path: replace(self._slots[path], layout=each.optimizer)
            for path, each in plan.tensors.items()
            if each.trainable
        }
        world.form(tensor.owners for tensor in plan.tensors.values())

    def blank(self) -> Tree[Tensor]:
        """Returns a tree of parameters that are sharded and allocated, but not yet filled."""
        world = self.world
        return tree.refill(self.plan.model.params, (world.placed(world.empty(s), s) for s in self._slots.values()))

    def seeded(self, params: Tree[Tensor], seed: int, but: Container[str] = ()) -> Tree[Tensor]:
        """Fills `params` with their starting values, except at the paths in `but`, and returns them."""
        stored = self.stored(params)
        for path, tensor in self.plan.tensors.items():
            param = tensor.param
            if path not in but and isinstance(param.init, Tensor) and self.plan.mesh.size > 1:
                # Each rank made these values by itself, perhaps from another seed.
                param = param.starting_at(self.world.hosts.broadcast(param.init.detach().to("cpu", copy=True)))
            if path not in but and path in stored:
                box = self.world.where.box(self._slots[path])
                param.fill(stored[path], box, seed, path, self.plan.backend.fill_elements)
        return params

    def adopted(self, params: Tree[Tensor]) -> Tree[Tensor]:
        """Returns a copy of `params`, sharded as this plan stores them."""
        given = tree.flatten(params)

        def adopt(path: str, slot: Slot) -> Tensor:
            x = _checked(given, path, slot, "init(params=...)")
            if isinstance(x, DTensor):
                mesh = self.world.device_mesh(slot.owners, nesting(slot.layout))
                if not mesh or x.device_mesh != mesh or list(x.placements) != placements(slot.layout, mesh):
                    raise UserError(f"init(params=...) has {path} from another layout. Give ft.whole(params).")
                return self.world.placed(local(x).to(slot.dtype, copy=True), slot)
            part = self.world.empty(slot)
            if self.world.holds(slot):
                part.copy_(x[self.world.where.box(slot).slices])
            return self.world.placed(part, slot)

        return tree.refill(self.plan.model.params, (adopt(*each) for each in self._slots.items()))

    def stored(self, params: Tree[Tensor]) -> dict[str, Tensor]:
        """Returns this rank's shards of `params`, by path."""
        flat = tree.flatten(params)
        if flat.keys() != self._slots.keys():
            path = min(flat.keys() ^ self._slots.keys())
            raise UserError(f"This state and this step disagree about {path}. Use the state that its own init gave.")
        return {path: local(flat[path]) for path in self._held}

    def replaced(self, params: Tree[Tensor], parts: Mapping[str, Tensor]) -> Tree[Tensor]:
        """Returns a tree like `params`, in which the paths in `parts` have those local shards."""
        return tree.map_with_path(
            lambda path, x: self.world.placed(parts[path], self._slots[path]) if path in parts else x, params
        )

    def placed_gradients(self, parts: Mapping[str, Tensor]) -> Tree[Tensor]:
        """Returns the tree of gradients that has these local shards, with None for what is not trained."""

        def placed(path: str, _: object) -> Tensor | None:
            if (slot := self._gradient_slots.get(path)) is None:
                return None
            return self.world.placed(parts[path] if path in parts else self.world.empty(slot), slot)

        return tree.map_with_path(placed, self.plan.model.params)

    def local_gradients(self, grads: Tree[Tensor]) -> dict[str, Tensor]:
        """Returns this rank's shards of `grads` in the optimizer's layout, by path."""
        given, parts = tree.flatten(grads), {}
        for path, slot in self._gradient_slots.items():
            if self.world.holds(slot):
                x = _checked(given, path, slot, "update(state, grads)")
                if isinstance(x, DTensor):
                    part = x.redistribute(placements=placements(slot.layout, x.device_mesh)).to_local()
                else:
                    part = x[self.world.where.box(slot).slices]
                parts[path] = part.to(self.world.device).contiguous()
        return parts


@torch.no_grad()
def whole(values: Tree[Tensor]) -> Tree[Tensor]:
    """All-gathers a tree of tensors onto every rank, so it must fit on one. All ranks must call it.

    Args:
        values: A tree of tensors or DTensors, such as `state.params` or the result of `step.logits`.

    Returns:
        The same tree with a plain, unsharded copy of each DTensor. Other leaves are returned as they are.
    """

    def one(x: Tensor) -> Tensor:
        if not isinstance(x, DTensor):
            return x
        mesh = x.device_mesh
        full = x.full_tensor() if mesh.get_coordinate() is not None else x.to_local().new_empty(x.shape)
        full = full.clone(memory_format=torch.contiguous_format)
        if mesh.size() < dist.get_world_size():
            dist.broadcast(full, int(mesh.mesh.flatten()[0]))
        return full

    return tree.map(one, values)


def _checked(given: Mapping[str, Tensor], path: str, slot: Slot, call: str) -> Tensor:
    if tuple(getattr(given.get(path), "shape", [-1])) != slot.shape:
        raise UserError(f"{call} needs a tensor of shape {slot.shape} at {path}.")
    return given[path]
