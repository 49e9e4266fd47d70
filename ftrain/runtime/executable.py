"""All that a rank needs to run batches of one shape."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ftrain.backends.operators import WAITING
from ftrain.compiler.constants import compute_constants
from ftrain.compiler.graph import Graph
from ftrain.compiler.lowering import IdRange, TableOf
from ftrain.compiler.pieces import PieceGraphs, term_shapes
from ftrain.costs.ledger import piece_costs
from ftrain.plan.plan import Plan
from ftrain.plan.program import Instruction
from ftrain.runtime.weights import Stacked


@dataclass(frozen=True, eq=False)
class Executable:
    """The graphs, constants and instructions with which a rank runs batches of one shape."""

    plan: Plan
    pieces: Sequence[PieceGraphs]
    constants: Sequence[Sequence[Tensor]]
    program: Sequence[Instruction]

    @staticmethod
    def of(
        plan: Plan,
        pieces: Sequence[PieceGraphs],
        instructions: Sequence[Instruction],
        known_constants: MutableMapping[str, Tensor],
    ) -> "Executable":
        graphs = dict.fromkeys(piece.constants for piece in pieces)
        made = {graph: compute_constants(graph, known_constants) for graph in graphs}
        return Executable(plan, pieces, [made[each.constants] for each in pieces], instructions)

    @cached_property
    def terms(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the batch's totals, by name."""
        return term_shapes(self.plan.model, self.pieces)

    @cached_property
    def term_names(self) -> list[list[str]]:
        """For each piece, the names of the totals that it adds to."""
        return [[self.plan.model.term_name(n, name) for name in each.terms] for n, each in enumerate(self.pieces)]

    @cached_property
    def stacks(self) -> list[list[Stacked]]:
        """The stacks of each piece."""
        return [
            [Stacked(tuple(reads[index] for index in stack.members), stack) for stack in piece.stacks]
            for piece, reads in zip(self.pieces, self.plan.reads, strict=True)
        ]

    @cached_property
    def bucket_stacks(self) -> list[list[Stacked]]:
        """The stacks of each bucket."""
        led_by = {each.paths[0]: each for stacks in self.stacks for each in stacks}
        return [[led_by[path] for path in paths if path in led_by] for paths in self.plan.buckets]

    @cached_property
    def id_ranges(self) -> list[tuple[int, IdRange]]:
        return list(dict.fromkeys(each for piece in self.pieces for each in piece.id_ranges))

    @cached_property
    def tables(self) -> list[TableOf]:
        return list(
            dict.fromkeys(each for piece in self.pieces for group, each in piece.placeholders if group == "tables")
        )

    @cached_property
    def uses_keys(self) -> bool:
        """Whether any graph reads a random key, as dropout does."""
        return any(("key", 0) in graph.reads for graph in self._passes)

    @property
    def _passes(self) -> set[Graph]:
        return {
            graph for each in self.pieces for graph in (each.forward, each.backward, each.backward_weights) if graph
        }

    @cached_property
    def waits_for_device(self) -> bool:
        """Whether the host reads a result in the middle of a step, which then cannot be captured."""
        return any(node.target in WAITING for graph in self._passes for node in graph.nodes.nodes)

    @cached_property
    def flops_per_launch(self) -> float:
        costs = [each for cost in piece_costs(self.plan, self.pieces, {}, fused=True) for each in cost.passes]
        return sum(each.flops + each.attention_flops for each in costs) / max(1, sum(each.calls for each in costs))
