"""Runs an optimizer's graph on DTensors, with the work that needs whole matrices shared out among the ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ftrain.compiler.graph import Graph
from ftrain.core.nodes import because
from ftrain.core.placements import as_dtensor
from ftrain.optim.orthogonal import orthogonalize, orthogonalizing_flops


def run_sharing(graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Runs `graph`, delaying each of Muon's `orthogonalize` calls until nothing else can run.

    The waiting calls are then shared out, so that the ranks work on different matrices at the same time.
    """
    interpreter, waiting = fx.Interpreter(graph.module), list(graph.nodes.nodes)
    values = interpreter.env
    values.update(zip(waiting, arguments, strict=False))
    output, waiting = waiting[-1], waiting[len(arguments) : -1]
    while waiting:
        shared = []
        for node in waiting:
            if all(each in values for each in node.all_input_nodes):
                if node.target is torch.ops.ftrain.orthogonalize.default:
                    shared.append(node)
                else:
                    values[node] = interpreter.run_node(node)
        calls: Any = {node: [x for (x,) in interpreter.fetch_args_kwargs_from_env(node)[0][:3]] for node in shared}
        for node, (x, rows, columns) in list(calls.items()):
            if isinstance(x, DTensor) and x.numel() > rows * columns:
                values[node] = [_stack_shared_out(*calls.pop(node))]
        results = _shared_out(*map(list, zip(*calls.values(), strict=True))) if calls else []
        values.update((node, [result]) for node, result in zip(calls, results, strict=True))
        waiting = [node for node in waiting if node not in values]
    return [values[node] for node in output.args[0]]


def _stack_shared_out(stack: DTensor, rows: int, columns: int) -> Tensor:
    """Has each rank orthogonalize some of a stack's matrices, such as experts. None gathers those of other ep ranks."""
    mesh = stack.device_mesh
    gathered, shared = [on if on == Shard(0) else Replicate() for on in stack.placements], [Shard(0)] * mesh.ndim
    with because("Muon's matrices"):
        own = stack.redistribute(placements=gathered).redistribute(placements=shared).to_local()
        (result,) = orthogonalize([own], [rows], [columns], [True])
        return as_dtensor(result, mesh, shared, stack.shape).redistribute(placements=gathered)


def _shared_out(tensors: list[Tensor], rows: list[int], columns: list[int]) -> list[Tensor]:
    if not (placed := [x for x in tensors if isinstance(x, DTensor)]):
        return orthogonalize(tensors, rows, columns, [True] * len(rows))
    mesh = placed[0].device_mesh
    own = int(np.ravel_multi_index(tuple(mesh.get_coordinate() or ()), mesh.shape))
    flops = [orthogonalizing_flops(x.numel(), *sizes) for x, *sizes in zip(placed, rows, columns, strict=True)]
    loads, wanted = [0] * min(mesh.size(), len(rows)), [False] * len(rows)
    for number in sorted(range(len(rows)), key=lambda number: -flops[number]):
        rank = loads.index(min(loads))
        loads[rank], wanted[number] = loads[rank] + flops[number], rank == own
    with because("Muon's matrices"):
        wholes = orthogonalize([x.full_tensor() for x in placed], rows, columns, wanted)
        return [
            as_dtensor(result, mesh, [Partial()] * mesh.ndim, x.shape).redistribute(
                placements=[Replicate() if each.is_partial() else each for each in x.placements]
            )
            for x, result in zip(placed, wholes, strict=True)
        ]
