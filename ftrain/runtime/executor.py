"""Follows one rank's program for one batch: all microbatches, forward and backward."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ftrain.compiler.lowering import TableOf
from ftrain.compiler.pieces import PieceGraphs
from ftrain.core.torch_internals import is_profiling
from ftrain.plan.program import Backward, Forward, Gather, Instruction, Receive, Reduce, Release, Send
from ftrain.runtime.executable import Executable
from ftrain.runtime.gradients import Gradients
from ftrain.runtime.graph_cache import GraphCache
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


class Microbatch(NamedTuple):
    leaves: Sequence[Tensor]
    keys: Tensor | None
    """[piece, row]"""
    tables: Mapping[TableOf, Tensor]
    counts: Mapping[TableOf, Tensor]


class Executor:
    def __init__(
        self,
        world: World,
        run: GraphCache,
        executable: Executable,
        weights: Weights,
        microbatches: Sequence[Microbatch],
        scale: Tensor | None,
        watch: Watch | None,
    ) -> None:
        """`scale` multiplies the loss before it is differentiated."""
        self.plan, self.world, self.run, self.executable = executable.plan, world, run, executable
        self.microbatches, self.scale, self.watch = microbatches, scale, watch
        self.weights, self.gradients, self.terms = weights, Gradients(self.plan, world), executable.terms
        self._results: list[Tensor] = []
        self._edges: dict[Edge, Sequence[Tensor]] = {}
        self._saved: dict[tuple[int, int], dict[str, Sequence[Tensor]]] = {}
        self._receiving: dict[Edge, list[Any]] = {}
        self._sending: deque[list[Any]] = deque()

    def execute(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The sums that the loss returned over the global batch, and this rank's part of the gradients."""
        if self.watch:
            self.watch.begin(self.executable.pieces, len(self.microbatches), len(self.microbatches[0].leaves[0]))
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
        wait = self.world.group().start_all_reduce(totals) if self.plan.mesh.size > 1 else lambda: totals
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
        executable, own = self.executable, self.microbatches[microbatch]
        environment: dict[str, Any] = {
            "weights": self.weights.take(executable.stacks[piece]),
            "constants": executable.constants[piece],
            "batch": own.leaves,
            "tables": own.tables,
            "counts": own.counts,
            "key": None if own.keys is None else [own.keys[piece]],
            "scale": [self.scale],
        }
        if prepare := executable.pieces[piece].prepare:
            environment["prepared"] = self.weights.prepared(piece, lambda: self.run(prepare, environment))
        return environment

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
        graphs, stacks = self.executable.pieces[piece], self.executable.stacks[piece]
        last = piece == len(self.executable.pieces) - 1
        environment = self._environment(piece, microbatch)
        if last:
            environment["x"] = self._take((piece, microbatch, False))
        else:
            environment |= self._saved.pop((piece, microbatch), {})
            environment["dy"] = self._take((piece + 1, microbatch, True))
        if graphs.backward is None:
            return
        environment["totals"] = dict(
            zip(graphs.added, self.gradients.totals([stacks[i] for i in graphs.added]), strict=True)
        )
        results = list(self.run(graphs.backward, environment))
        if last:
            self._results += results[: len(self.terms)]
            del results[: len(self.terms)]
        count = len(results) - len(graphs.fresh)
        self._give((piece, microbatch, True), results[:count])
        for number, gradient in zip(graphs.fresh, results[count:], strict=True):
            self.gradients.unreduced |= stacks[number].parts(gradient)

    def _take(self, edge: Edge) -> Sequence[Tensor]:
        self.world.wait(self._receiving.pop(edge, ()))
        return self._edges.pop(edge, ())

    def _send(self, edge: Edge, rank: int) -> None:
        self._sending.append(_start(dist.isend, self._take(edge), rank))
        self._wait_for_sends(_SENDS_IN_FLIGHT)

    def _receive(self, edge: Edge, rank: int) -> None:
        piece, _, gradient = edge
        values = [each for each in self.executable.pieces[piece].inputs if each.differentiable or not gradient]
        self._edges[edge] = [torch.empty(v.local, dtype=v.dtype, device=self.world.device) for v in values]
        self._receiving[edge] = _start(dist.irecv, self._edges[edge], rank)

    def _wait_for_sends(self, leaving: int) -> None:
        while len(self._sending) > leaving:
            self.world.wait(self._sending.popleft())


def _start(transfer: Any, tensors: Sequence[Tensor], rank: int) -> list[Any]:
    """As a batch, since NCCL would otherwise make a communicator for each pair of ranks, and torch warn of it."""
    return dist.batch_isend_irecv([dist.P2POp(transfer, x, rank) for x in tensors]) if tensors else []
