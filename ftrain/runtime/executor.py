"""Follows one rank's program for one batch: all microbatches, forward and backward."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from math import prod
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ftrain.backends.collectives import Finish
from ftrain.compiler.graph import Graph
from ftrain.compiler.lowering import TableOf
from ftrain.compiler.pieces import PieceGraphs
from ftrain.core.torch_internals import is_profiling
from ftrain.plan.program import (
    Backward,
    BackwardWeights,
    Forward,
    Gather,
    Instruction,
    Receive,
    Reduce,
    Release,
    Send,
    SumTerms,
    SumTied,
)
from ftrain.runtime.executable import Executable
from ftrain.runtime.gradients import Gradients
from ftrain.runtime.graph_cache import GraphCache
from ftrain.runtime.weights import Weights
from ftrain.runtime.world import World

# Waiting for an older send frees its tensor; schedules are safe even if every send blocks.
_SENDS_IN_FLIGHT = 4
_FLAGS = {flag: torch.tensor([flag], device="cpu") for flag in (False, True)}
_PASSES = Forward, Backward, BackwardWeights

Edge = tuple[int, int, bool]
"""The key of a tensor between pieces: (piece, microbatch, False) for its input, or True for the input's gradient."""


class Watch(Protocol):
    """An observer of the tensors that pass between pieces during a step."""

    def begin(self, pieces: Sequence[PieceGraphs], microbatches: int, rows: int, length: int | None) -> None:
        """Receives the number of microbatches, and the numbers of rows and positions that this rank has of each."""

    def see(self, piece: int, gradient: bool, tensors: Sequence[Tensor]) -> None:
        """Receives this rank's shard of a piece's input, or of its gradient, for one microbatch after another."""


def named_range(name: str) -> AbstractContextManager:
    """Returns a context that labels its work for torch's profiler and Nsight. It is free if neither is running."""
    return torch.profiler.record_function(name) if is_profiling() else nullcontext()


class Microbatch(NamedTuple):
    """The inputs of one microbatch: its tensors, random keys and tables."""

    leaves: Sequence[Tensor]
    keys: Tensor | None
    """The random keys, [piece, row], or None if no graph reads one."""
    tables: Mapping[TableOf, Tensor]
    counts: Mapping[TableOf, Tensor]


class Executor:
    """The interpreter of one rank's instructions for one batch, which holds the activations meanwhile."""

    def __init__(
        self,
        world: World,
        run: GraphCache,
        executable: Executable,
        weights: Weights,
        microbatches: Sequence[Microbatch],
        scale: Tensor | None,
        watch: Watch | None,
        caches: Sequence[Mapping[int, Tensor]] = (),
    ) -> None:
        """Takes the `scale` that multiplies the loss before it is differentiated, and in decoding, `caches`."""
        self.plan, self.world, self.run, self.executable = executable.plan, world, run, executable
        self.microbatches, self.scale, self.watch, self.caches = microbatches, scale, watch, caches
        self.weights, self.gradients, self.terms = weights, Gradients(self.plan, world), executable.terms
        self._terms: dict[int, list[Tensor]] = defaultdict(list)
        self._totals: Finish | None = None
        self._common: dict[tuple[Graph, int], Sequence[Tensor]] = {}
        self._edges: dict[Edge, Sequence[Tensor]] = {}
        self._saved: dict[tuple[int, int], dict[str, Sequence[Tensor]]] = {}
        self._receiving: dict[Edge, list[Any]] = {}
        self._sending: deque[list[Any]] = deque()

    def execute(self, instructions: Sequence[Instruction] | None = None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the totals of the global batch, and this rank's part of the gradients."""
        profiling = is_profiling()
        for instruction in instructions or self.executable.program:
            with named_range(self._name(instruction)) if profiling else nullcontext():
                self._follow(instruction)
        self._wait_for_sends(0)
        with named_range("reduce"):
            gradients = self.gradients.finish()
        parts = self._totals().split([prod(shape) for shape in self.terms.values()]) if self._totals else ()
        return {name: x.view(shape) for (name, shape), x in zip(self.terms.items(), parts, strict=True)}, gradients

    def outputs(self, microbatch: int) -> Sequence[Tensor]:
        """Returns what a chain that ends in outputs has made. Only the last stage has any."""
        return self._take((len(self.executable.pieces), microbatch, False))

    def _own_totals(self) -> Tensor:
        """Returns this rank's partial sums of all totals, end to end. tp's ranks agree, so only the first counts."""
        found: dict[str, list[Tensor]] = defaultdict(list)
        for piece, terms in self._terms.items() if self.world.place["tp"] == 0 else ():
            names = self.executable.term_names[piece]
            summed = torch.cat([x.view(-1) for x in terms]).view(len(self.microbatches), -1).sum(0)
            if len(self._terms) == 1 and names == list(self.terms):
                return summed
            for name, part in zip(names, summed.split([prod(self.terms[name]) for name in names]), strict=True):
                found[name].append(part)
        zeros = torch.zeros(max(map(prod, self.terms.values())), device=self.world.device)
        parts = ((found[name] or [zeros[: prod(shape)]]) for name, shape in self.terms.items())
        return torch.cat([each[0] if len(each) == 1 else torch.stack(each).sum(0) for each in parts])

    def _follow(self, instruction: Instruction) -> None:
        match instruction:
            case Forward(piece, microbatch):
                self._forward(piece, microbatch)
            case Backward(piece, microbatch):
                self._backward(piece, microbatch)
            case BackwardWeights(piece, microbatch):
                if graph := self.executable.pieces[piece].backward_weights:
                    self.run(graph, self._saved.pop((piece, microbatch)) | self._totals_of(piece))
            case Gather():
                self.weights.gather(instruction)
            case Release(bucket):
                self.weights.release(bucket)
            case Reduce():
                self.gradients.reduce(instruction)
            case SumTerms():
                self._wait_for_sends(0)
                own, ranks = self._own_totals(), self.plan.mesh.size
                self._totals = self.world.group().start_all_reduce(own) if ranks > 1 else lambda: own
            case SumTied(exchange):
                self.gradients.sum_tied(exchange)
            case Send(piece, microbatch, gradient, peer):
                self._send((piece, microbatch, gradient), self.world.rank_at(peer))
            case Receive(piece, microbatch, gradient, peer):
                self._receive((piece, microbatch, gradient), self.world.rank_at(peer))

    def _name(self, instruction: Instruction) -> str:
        piece = self.plan.model.piece_name(instruction.piece) if isinstance(instruction, _PASSES) else ""
        return f"{type(instruction).__name__.lower()} {piece}".strip()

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
            "caches": self.caches[piece] if self.caches else None,
        }
        if prepare := executable.pieces[piece].prepare:
            environment["prepared"] = self.weights.prepared(piece, prepare, lambda: self.run(prepare, environment))
        if common := executable.pieces[piece].common:
            if (common, microbatch) not in self._common:
                self._common[common, microbatch] = self.run(common, environment)
            environment["common"] = self._common[common, microbatch]
        return environment

    def _forward(self, piece: int, microbatch: int) -> None:
        graphs = self.executable.pieces[piece]
        assert graphs.forward is not None
        x = self._take((piece, microbatch, False))
        results = self.run(graphs.forward, self._environment(piece, microbatch) | {"x": x})
        if self.plan.drops_results(piece, self.world.place["pp"]):
            return
        count = graphs.passed_on + len(graphs.terms)
        self._give((piece + 1, microbatch, False), results[: graphs.passed_on])
        if graphs.terms:
            self._terms[piece] += results[graphs.passed_on : count]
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
        results = iter(self.run(graphs.backward, environment | self._totals_of(piece)))
        terms, dx = (list(islice(results, count)) for count in (len(graphs.terms) * last, graphs.passed_back))
        if not self.plan.drops_results(piece, self.world.place["pp"]):
            self._give((piece, microbatch, True), dx)
            if last:
                self._terms[piece] += terms
        for number, gradient in zip(graphs.fresh, results, strict=False):
            self.gradients.unreduced |= stacks[number].parts(gradient)
        if graphs.backward_weights:
            self._saved[piece, microbatch] = {"operands": list(results)}

    def _totals_of(self, piece: int) -> dict[str, Any]:
        """Returns the inputs by which a backward pass adds to the totals of a piece's gradients."""
        graphs = self.executable.pieces[piece]
        stacks = self.executable.stacks[piece]
        added = [stacks[index] for index in graphs.added]
        totals, is_first = self.gradients.totals(added, [stacks[index] for index in graphs.overwritten])
        return {"totals": dict(zip(graphs.added, totals, strict=True)), "is_first": [_FLAGS[is_first]]}

    def _take(self, edge: Edge) -> Sequence[Tensor]:
        self.world.wait(self._receiving.pop(edge, ()))
        return self._edges.pop(edge, ())

    def _send(self, edge: Edge, rank: int) -> None:
        # The sender of a shared piece's input needs that too.
        tensors = self._edges[edge] if self.plan.is_shared(edge[0]) else self._take(edge)
        self._sending.append(_start(dist.isend, tensors, rank))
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
    """Starts sends or receives as one batch. Otherwise NCCL makes a communicator for each pair, and torch warns."""
    return dist.batch_isend_irecv([dist.P2POp(transfer, x, rank) for x in tensors]) if tensors else []
