"""What the peers share: their rows of the batch, and clipping followed by fused AdamW."""

from contextlib import nullcontext
from itertools import groupby

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def microbatches(cell, tokens, targets):
    """This rank's, each with whether it is the last."""
    own = (x.chunk(cell.data_ranks)[dist.get_rank() if cell.data_ranks > 1 else 0] for x in (tokens, targets))
    parts = (x.chunk(cell.microbatches) for x in own)
    return [(*pair, number == cell.microbatches) for number, pair in enumerate(zip(*parts, strict=True), 1)]


def accumulating(model, is_last):
    """Until the last microbatch, weights stay gathered and gradients unreduced."""
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
    return model.no_sync() if hasattr(model, "no_sync") and not is_last else nullcontext()


def _mesh_of(parameter):
    return str(getattr(parameter, "device_mesh", ""))


def updater(model, stages=False):
    """Tensors of one kind are updated together, since fused operators cannot mix meshes."""
    groups = [list(same) for _, same in groupby(sorted(model.parameters(), key=_mesh_of), _mesh_of)]
    optimizer = torch.optim.AdamW([{"params": g} for g in groups], 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)

    def update():
        norms = [torch.nn.utils.get_total_norm([p.grad for p in group]) for group in groups]
        square = sum((norm.full_tensor() if isinstance(norm, DTensor) else norm) ** 2 for norm in norms)
        if stages:
            dist.all_reduce(square)
        for group in groups:
            torch.nn.utils.clip_grads_with_norm_(group, 1.0, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return update
