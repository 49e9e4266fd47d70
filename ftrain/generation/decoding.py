"""The interpreter under which a piece is traced for generation. Only the primitives that cross positions differ."""

import torch
from torch import Tensor, fx

from ftrain.backends import caches
from ftrain.compiler.lowering import Lowering
from ftrain.primitives.masks import AttentionOptions


class Decoding(Lowering):
    """The interpreter for generation. If the batch has `documents` it prefills, and else it decodes a token a row.

    The batch also has each token's `positions` and `slots`, the numbers of the caches' rows; and `room`, whose
    length is the most tokens that a slot holds.
    """

    roles = ("decode", "lower")
    hoists = True

    @property
    def positions(self) -> Tensor:
        return self.batch["positions"]

    @property
    def documents(self) -> Tensor | None:
        return self.batch.get("documents")

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> Tensor:
        """Computes `linear` on local tensors, never in fp8, whose scales would make a text depend on the others."""
        kernel = self.backend.decoding_linear if self.documents is None else self.backend.linear
        return kernel(x, weight, bias, inputs)

    def fill_cache(self, k: Tensor, v: Tensor) -> Tensor:
        """Stores the prompts' keys and values, and returns a `v` whose use keeps that store in the graph."""
        return v + caches.fill_cache(k, v, *self._caches(k, v), self.batch["slots"], self.positions)

    def attend_to_cache(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Stores the key and value of each row's new token, and attends from that token to its slot's cache."""
        room, reach = self.batch["room"], self.lister(self.positions)(caches.Reach(bool(self.backend.replay_flops)))
        assert reach is not None
        behind = self.positions[:, None, None] - torch.arange(room.shape[1], device=q.device)
        mask = (behind >= 0) & (behind < (options.window or room.shape[1]))
        places = self.batch["slots"], self.positions
        return caches.attend_to_cache(q, k, v, *self._caches(k, v), *places, mask, reach.used, float(options.cap or 0))

    def _caches(self, *stored: Tensor) -> list[Tensor]:
        slots, room = self.batch["room"].shape[:2]
        first = sum(group == "caches" for group, _ in self.placeholders)
        return [
            self.placeholder(("caches", number), (slots, x.shape[2], room, x.shape[3]), x.dtype, x.device)
            for number, x in enumerate(stored, first)
        ]

    @staticmethod
    def finish(graph: fx.Graph) -> None:
        """Replaces the pure cache operators of the trace by those that are declared to write in place."""
        for node in graph.nodes:
            node.target = caches.CHANGING_TWINS.get(node.target, node.target)
