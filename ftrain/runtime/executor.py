"""Follows one rank's program for one batch: all microbatches, forward and backward."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ftrain.compiler.kernels.collectives import start_sum
from ftrain.compiler.lowering import IdRange
from ftrain.compiler.pieces import PieceGraphs
from ftrain.compiler.plan import Plan
from ftrain.compiler.program import Backward, Forward, Gather, Instruction, Receive, Reduce, Release, Send
from ftrain.core import tree
from ftrain.core.torch_internals import is_profiling
from ftrain.runtime.gradients import Gradients
from ftrain.runtime.runner import Runner
from ftrain.runtime.weights import Weights
from ftrain.runtime.world import World

# Waiting for an older send frees its tensor; schedules are safe even if every send blocks.
_SENDS_IN_FLIGHT = 4

Edge = tuple[int, int, bool]
"""The input of a piece for a microbatch, or (True) its gradient."""


class Watch(Protocol):
    def begin(self, pieces: Sequence[PieceGraphs], microbatches: int, rows: int) -> None: ...

    def see(self, piece: int, gradient: bool, tensors: Sequence[Tensor]) -> None:
        """This rank's part of a piece's input, or of its gradient, one microbatch after another."""


def named_range(name: str) -> AbstractContextManager:
    """For torch's profiler and Nsight. With neither running it costs next to nothing."""
    return torch.profiler.record_function(name) if is_profiling() else nullcontext()


@dataclass(frozen=True)
class Executable:
    """All that batches of one shape need."""

    pieces: Sequence[PieceGraphs]
    constants: Sequence[Sequence[Tensor]]
    program: Sequence[Instruction]

    @cached_property
    def id_ranges(self) -> list[tuple[int, IdRange]]:
        return list(dict.fromkeys(each for piece in self.pieces for each in piece.id_ranges))

    @cached_property
    def draws(self) -> bool:
        graphs = [graph for piece in self.pieces for graph in (piece.forward, piece.backward) if graph]
        return any(("key", 0) in graph.reads for graph in graphs)


class Execution:
    def __init__(
        self,
        plan: Plan,
        world: World,
        run: Runner,
        executable: Executable,
        stored: Mapping[str, Tensor],
        microbatches: Sequence[Sequence[Tensor]],
        keys: Tensor | None,
        scale: Tensor | None,
        watch: Watch | None,
    ) -> None:
        """`keys` is [piece, microbatch, row], and `scale` multiplies the loss before it is differentiated."""
        self.plan, self.world, self.run, self.executable = plan, world, run, executable
        self.microbatches, self.keys, self.scale, self.watch = microbatches, keys, scale, watch
        self.weights, self.gradients = Weights(plan, world, stored), Gradients(plan, world)
        self.terms = {name: each.shape for name, each in tree.flatten(executable.pieces[-1].outputs).items()}
        self._results: list[Tensor] = []
        self._edges: dict[Edge, Sequence[Tensor]] = {}
        self._saved: dict[tuple[int, int], dict[str, Sequence[Tensor]]] = {}
        self._receiving: dict[Edge, list[Any]] = {}
        self._sending: deque[list[Any]] = deque()

    def execute(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The sums that the loss returned over the global batch, and this rank's part of the gradients."""
        if self.watch:
            self.watch.begin(self.executable.pieces, len(self.microbatches), len(self.microbatches[0][0]))
        profiling = is_profiling()
        for instruction in self.executable.program:
            with named_range(self._name(instruction)) if profiling else nullcontext():
                self._follow(instruction)
        self._wait_for_sends(0)
        sizes = [prod(shape) for shape in self.terms.values()]
        totals = torch.zeros(sum(sizes), device=self.world.device)
        # Every tp rank has the same loss, and only the last stage has any.
        if self._results and self.world.place["tp"] == 0:
            totals = torch.cat([x.view(-1) for x in self._results]).view(-1, len(totals)).sum(0)
        wait = start_sum(totals, self.world.group()) if self.plan.mesh.size > 1 else lambda: totals
        with named_range("reduce"):
            gradients = self.gradients.finish()
        sums = zip(self.terms.items(), wait().split(sizes), strict=True)
        return {name: x.view(shape) for (name, shape), x in sums}, gradients

    def _follow(self, instruction: Instruction) -> None:
        match instruction:
            case Forward(piece, microbatch):
                self._forward(piece, microbatch)
            case Backward(piece, microbatch):
                self._backward(piece, microbatch)
            case Gather(bucket):
                self.weights.gather(bucket)
            case Release(bucket):
                self.weights.release(bucket)
            case Reduce(bucket, final):
                self.gradients.reduce(bucket, final)
            case Send(piece, microbatch, gradient, peer):
                self._send((piece, microbatch, gradient), self.world.rank_at(peer))
            case Receive(piece, microbatch, gradient, peer):
                self._receive((piece, microbatch, gradient), self.world.rank_at(peer))

    def _name(self, instruction: Instruction) -> str:
        is_pass = isinstance(instruction, Forward | Backward)
        return type(instruction).__name__.lower() + (f" {self.plan.piece_name(instruction.piece)}" if is_pass else "")  # type: ignore[union-attr]

    def _give(self, edge: Edge, tensors: Sequence[Tensor]) -> None:
        self._edges[edge] = tensors
        if self.watch:
            self.watch.see(edge[0], edge[2], tensors)

    def _environment(self, piece: int, microbatch: int) -> dict[str, Any]:
        return {
            "weights": self.weights.take(self.plan.reads[piece]),
            "constants": self.executable.constants[piece],
            "batch": self.microbatches[microbatch],
            "key": None if self.keys is None else [self.keys[piece, microbatch]],
            "scale": [self.scale],
        }

    def _forward(self, piece: int, microbatch: int) -> None:
        graphs = self.executable.pieces[piece]
        assert graphs.forward is not None
        x = self._take((piece, microbatch, False))
        results = self.run(graphs.forward, self._environment(piece, microbatch) | {"x": x})
        if piece == len(self.executable.pieces) - 1:
            self._results += results
            return
        count = len(self.executable.pieces[piece + 1].inputs)
        self._give((piece + 1, microbatch, False), results[:count])
        if graphs.backward is not None:
            self._saved[piece, microbatch] = {"x": x, "saved": results[count:]}

    def _backward(self, piece: int, microbatch: int) -> None:
        graphs, paths = self.executable.pieces[piece], self.plan.reads[piece]
        last = piece == len(self.executable.pieces) - 1
        environment = self._environment(piece, microbatch)
        if last:
            environment["x"] = self._take((piece, microbatch, False))
        else:
            environment |= self._saved.pop((piece, microbatch), {})
            environment["dy"] = self._take((piece + 1, microbatch, True))
        if graphs.backward is None:
            return
        environment["totals"] = {i: self.gradients.total(paths[i], environment["weights"][i]) for i in graphs.added}
        results = list(self.run(graphs.backward, environment))
        if last:
            self._results += results[: len(self.terms)]
            del results[: len(self.terms)]
        count = len(results) - len(graphs.fresh)
        self._give((piece, microbatch, True), results[:count])
        self.gradients.unreduced.update(zip((paths[i] for i in graphs.fresh), results[count:], strict=True))

    def _take(self, edge: Edge) -> Sequence[Tensor]:
        self.world.wait(self._receiving.pop(edge, ()))
        return self._edges.pop(edge, ())

    def _send(self, edge: Edge, rank: int) -> None:
        self._sending.append([dist.isend(x, rank) for x in self._take(edge)])
        self._wait_for_sends(_SENDS_IN_FLIGHT)

    def _receive(self, edge: Edge, rank: int) -> None:
        piece, _, gradient = edge
        values = [each for each in self.executable.pieces[piece].inputs if each.differentiable or not gradient]
        self._edges[edge] = [torch.empty(v.local, dtype=v.dtype, device=self.world.device) for v in values]
        self._receiving[edge] = [dist.irecv(x, rank) for x in self._edges[edge]]

    def _wait_for_sends(self, leaving: int) -> None:
        while len(self._sending) > leaving:
            self.world.wait(self._sending.popleft())
