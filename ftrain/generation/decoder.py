"""Computes the next token's logits for this rank's share of the texts, on the step's own layout of the weights."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ftrain import nn
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import Lowering
from ftrain.compiler.pieces import trace_pieces
from ftrain.compiler.probe import first_to_mix
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.primitive import Interpreter, Primitive
from ftrain.core.torch_internals import zero_each
from ftrain.core.tree import Tree
from ftrain.generation.decoding import Decoding
from ftrain.generation.weights import Buffers, WeightsInBuffers
from ftrain.objectives.targets import logits_in
from ftrain.plan.program import Gather, Release, program
from ftrain.runtime import batches
from ftrain.runtime.executable import Executable
from ftrain.runtime.executor import Executor, Microbatch
from ftrain.runtime.forward_backward import Feed, Sums
from ftrain.runtime.graph_cache import GraphCache
from ftrain.runtime.replay import Replayer
from ftrain.runtime.step import Step
from ftrain.runtime.weights import Weights

_MOST_SHAPES = 64


class Survey(Interpreter):
    """An interpreter that finds a model's limits on positions, and whether its primitives can use a cache."""

    def __init__(self) -> None:
        super().__init__()
        self.limits: list[int] = []
        self.has_rules = True

    def primitive(self, primitive: Primitive, arguments: Mapping[str, Any]) -> Any:
        self.limits += [arguments["limit"]] if primitive is nn.positions and arguments["limit"] else []
        self.has_rules &= not primitive.crosses_positions or "decode" in primitive.rules
        # The survey's batch has no documents, so these are the model's own, which a cache knows nothing of.
        self.has_rules &= getattr(arguments.get("options"), "documents", arguments.get("documents")) is None
        if not getattr(arguments.get("options"), "causal", True):
            raise UserError("Only a model whose attention is causal can generate text.")
        return primitive(**arguments)


class Programs:
    """The plan and traced graphs with which a Step generates, kept between calls. All cp ranks do the same work."""

    def __init__(self, step: Step) -> None:
        self.world, self.graphs, self.eager = step.world, step.graphs, GraphCache(None)
        self.cuda_graphs = step.cuda_graphs
        # Eager decoding launches thousands of kernels a token. Other compilers' code may not be capturable.
        self.captures_by_default = step.compiler in (None, "inductor")
        self.plan = step.plan.ending_in(_picked_logits)
        self._whole_rows = replace(self.plan, mesh=replace(self.plan.mesh, cp=1))
        self._context = replace(step.passes.context, cp=None, cp_index=0)
        self._executables: OrderedDict[Hashable, Executable] = OrderedDict()
        ids = Value((1, 4), (1, 4), torch.int64)
        every = step.plan.ending_in(lambda outputs, batch: _dense(logits_in(outputs)))
        mixes = first_to_mix(every, {"tokens": ids, "targets": ids}, by_positions=True, watch=(survey := Survey()))
        self.is_cached = survey.has_rules and not mixes
        """Whether a key-value cache can be used.

        A model that mixes positions by other means than attention rereads each text for every token.
        """
        self.limit = min(survey.limits, default=None)
        """The number of positions that the model has, or None if it has no limit."""

    def executable(self, batch: Mapping[str, Tensor]) -> Executable:
        """Returns the Executable for a batch of these shapes, and traces it if it is not cached."""
        if (kind := tuple((name, x.shape) for name, x in batch.items())) not in self._executables:
            described = tree.map(lambda x: Value(tuple(x.shape), tuple(x.shape), x.dtype), batch)
            lowering = Decoding if self.is_cached else Lowering
            context = replace(self._context, compiled=self._context.compiled and "picks" not in batch)
            tracer = partial(
                trace_pieces, context=context, batch=described, microbatches=1, train=False, lowering=lowering
            )
            pieces = self.world.kernel_guard.trace(self._whole_rows, tracer, self.world.hosts)
            instructions = program(self.plan, self.world.place["pp"], 1, train=False)
            self._executables[kind] = Executable.of(self.plan, pieces, instructions, {})
            if len(self._executables) > _MOST_SHAPES:
                self._executables.popitem(last=False)
        self._executables.move_to_end(kind)
        return self._executables[kind]


class Decoder:
    """The caches, gathered weights and CUDA graphs of generation. Each of `rows` slots holds up to `room` tokens.

    It serves one call at a time, between `begin` and `end`. The methods that compute return [rows, vocab] on the
    last stage, and None on the others.
    """

    def __init__(self, programs: Programs, rows: int, room: int) -> None:
        self.programs = programs
        self.world = programs.world
        self.rows = rows
        self.room = room
        # A spare slot takes the padding. The tensor is empty: it only tells the trace of these sizes.
        self._room = torch.empty(rows + 1, room, 0)
        self._caches: list[dict[int, Tensor]] = []
        self._buffers = Buffers()
        self._replay = Replayer(self.world, programs.cuda_graphs, programs.captures_by_default)
        self._may_replay = self._replay.is_on
        self._stored: Mapping[str, Tensor] = {}
        self._read_in_place: list[Tensor] = []
        self._weights: dict[Hashable, Weights] = {}
        self._has_decoded = False
        self._decoding: Executable | None = None

    def begin(self, stored: Mapping[str, Tensor]) -> None:
        """Starts a call with this rank's `stored` shards of the weights."""
        plan = self.programs.plan
        self._stored = stored
        # A graph reads these weights where they are stored, and so is bound to them.
        self._read_in_place = [x for path, x in stored.items() if plan.reshard or not plan.tensors[path].is_copied]
        self._has_decoded = False
        # What a mask hides must be finite, which earlier weights may not have been.
        zero_each(self._cache_tensors())

    def end(self) -> bool:
        """Lets go of the call's weights. Returns whether a later call would gain from this decoder's graphs."""
        self._stored = {}
        self._read_in_place = []
        self._weights = {}
        if self._decoding is not None:
            # Prefill has many shapes, and no graphs.
            self._buffers = self._buffers.used_by(self._decoding)
        if self._may_replay and not self._replay.is_on:
            # A capture has failed, and those of later calls would too.
            self.programs.cuda_graphs = False
        return self._replay.is_in_use

    @property
    def nbytes(self) -> int:
        """The device memory that it holds between calls, beside the graphs' own."""
        return sum(cache.nbytes for cache in self._cache_tensors()) + self._buffers.nbytes

    def read(self, texts: Mapping[int, Sequence[int]], length: int) -> Tensor | None:
        """Prefills the caches with each slot's prompt in `texts`, packed into one row of `length`."""
        tokens, places, slots = (np.full((1, length), filler, np.int64) for filler in (0, 0, self.rows))
        picks, start = np.zeros(self.rows, np.int64), 0
        for slot, ids in texts.items():
            own, start = slice(start, start + len(ids)), start + len(ids)
            tokens[0, own], places[0, own], slots[0, own], picks[slot] = ids, range(len(ids)), slot, start - 1
        return self._run(
            {"tokens": tokens, "positions": places, "slots": slots, "documents": slots.copy(), "picks": picks}
        )

    def advance(self, tokens: Sequence[int], places: Sequence[int]) -> Tensor | None:
        """Decodes one step, given each slot's newest token and that token's position."""
        columns = {"tokens": tokens, "positions": places, "slots": range(self.rows)}
        return self._run({name: np.array(each, np.int64)[:, None] for name, each in columns.items()})

    def reread(self, texts: Sequence[Sequence[int]], length: int) -> Tensor | None:
        """Runs the model on each slot's full text, padded to `length`, with no cache."""
        tokens = np.array([[*ids, *[0] * (length - len(ids))] for ids in texts], np.int64)
        picks = np.array([row * length + max(0, len(ids) - 1) for row, ids in enumerate(texts)], np.int64)
        return self._run({"tokens": tokens, "picks": picks})

    def _run(self, arrays: Mapping[str, np.ndarray]) -> Tensor | None:
        batch = {name: torch.from_numpy(each) for name, each in arrays.items()}
        batch |= {"targets": batch["tokens"].clone(), "room": self._room}
        executable, leaves = self.programs.executable(batch), tree.leaves(batch)
        counts = np.zeros((1, len(executable.tables)), np.int64)
        tables = [
            batches.tabulate(each.table, leaves[each.leaf], count)
            for each, count in zip(executable.tables, counts.T, strict=True)
        ]
        feed = Feed(executable, batches.Share(batch, range(self.rows), 1), {"batch": leaves, "tables": tables}, counts)
        # Prompts come in many lengths, and their products are large, so they are neither compiled nor captured.
        if "picks" in batch:
            batches.check_ids(batch, executable.id_ranges)
            return self._execute(self.programs.eager, feed).get("logits")
        work = partial(self._execute, self.programs.graphs)
        # A call's first token brings the compute copies up to date, which no graph does.
        if self._replay.suits(executable) and self._has_decoded:
            return self._replay(feed, self._read_in_place, work, "a token of generation").get("logits")
        self._has_decoded = True
        self._decoding = executable
        return work(feed).get("logits")

    def _new_weights(self, executable: Executable) -> Weights:
        plan = self.programs.plan
        if plan.reshard:
            return Weights(plan, self.world, executable.bucket_stacks, self._stored, {})
        return WeightsInBuffers(executable, self.world, self._stored, self._buffers)

    def _cache_tensors(self) -> list[Tensor]:
        return [cache for caches in self._caches for cache in caches.values()]

    def _execute(self, graphs: GraphCache, feed: Feed) -> Sums:
        executable, inputs, plan = feed.executable, self.world.uploaded(feed.inputs), self.programs.plan
        self._caches = self._caches or self._empty_caches(executable)
        # Unless the model is too large for that, the weights are gathered once, and stay.
        instructions = [each for each in executable.program if plan.reshard or not isinstance(each, Release)]
        if (stacks := tuple(each.paths for bucket in executable.bucket_stacks for each in bucket)) not in self._weights:
            self._weights[stacks] = self._new_weights(executable)
        elif not plan.reshard:
            instructions = [each for each in instructions if not isinstance(each, Gather)]
        tables = {name: each[0] for name, each in zip(executable.tables, inputs["tables"], strict=True)}
        counts = {
            name: torch.tensor([each]) for name, each in zip(executable.tables, feed.counts[0].tolist(), strict=True)
        }
        microbatch = Microbatch(inputs["batch"], None, tables, counts)
        executor = Executor(
            self.world, graphs, executable, self._weights[stacks], [microbatch], None, None, self._caches
        )
        executor.execute(instructions)
        return dict(zip(["logits"], executor.outputs(0), strict=False))

    def _empty_caches(self, executable: Executable) -> list[dict[int, Tensor]]:
        plan, world = executable.plan, self.world
        here = {
            piece
            for stage, pieces in enumerate(plan.stages)
            for piece in pieces
            if world.place["pp"] in plan.schedule.ranks_of(stage)
        }
        return [
            {
                # What a mask hides must still be finite.
                number: torch.zeros(like.local, dtype=like.dtype, device=world.device)
                for (group, number), like in graphs.placeholders.items()
                if group == "caches" and piece in here
            }
            for piece, graphs in enumerate(executable.pieces)
        ]


def _dense(logits: nn.Logits | Tensor) -> Tensor:
    return logits.dense() if isinstance(logits, nn.Logits) else logits


def _picked_logits(outputs: Tree, batch: Tree) -> Tensor:
    """Returns [rows, vocab], for the tokens that the batch `picks`, or else for each row's only one."""
    logits = logits_in(outputs)
    if (x := logits.x if isinstance(logits, nn.Logits) else logits).shape[:-1] != batch["tokens"].shape:
        raise UserError(f"Only a model with logits for each token can generate text, and these are {list(x.shape)}.")
    x = nn.constrain(x, "_ _ _").flatten(0, 1)
    x = x.index_select(0, batch["picks"]) if "picks" in batch else x
    return nn.constrain(_dense(replace(logits, x=x) if isinstance(logits, nn.Logits) else x), "_ _")
