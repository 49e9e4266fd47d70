"""A transform that lets any language model read a preference pair as one text: the prompt once, then both replies."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ftrain import nn
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.outputs import Objective, PieceFunction, named_like
from ftrain.core.primitive import Interpreter, Primitive
from ftrain.core.tree import Tree
from ftrain.objectives.preferences import SHARES_PROMPTS, dpo, knows_pairs
from ftrain.primitives.along_row import along_row_primitive
from ftrain.primitives.attention import attention_primitive


def on_pairs(model: Model, objective: Objective = dpo) -> Model:
    """Trains a language model on packed preference pairs. The second reply sees the prompt, and not the first reply.

    Args:
        model: Any model that looks along its rows only through `ft.nn.attention` and `ft.nn.positions`.
        objective: A loss that is built on `ft.objectives.Pairs`.

    Returns:
        A model for the batches that a spec makes of `chosen` and `rejected`. It still samples and exports as before.
    """
    scored = replace(model, objective=objective)
    wrappers: dict[Hashable, PieceFunction] = {}
    pieces = [replace(each, fn=wrappers.setdefault(each.kind, _sharing_prompts(each.fn))) for each in scored.pieces]
    return replace(scored, pieces=pieces)


def _sharing_prompts(fn: PieceFunction) -> PieceFunction:
    def piece(p: Tree, x: Tree, batch: Tree, key: Tensor | None) -> Tree:
        if "ends" not in batch:
            return fn(p, x, batch, key)
        with _Branching(batch):
            return fn(p, x, batch | {SHARES_PROMPTS: True}, key)

    return named_like(fn, piece)


class _Branching(Interpreter):
    """Gives the model the batch's own positions and mask, which also keep the pairs of a row apart."""

    def __init__(self, batch: Tree) -> None:
        super().__init__()
        self.batch = batch

    def primitive(self, primitive: Primitive, arguments: Mapping[str, Any]) -> Any:
        if primitive is nn.positions:
            # The call still refuses rows that are too long for the model.
            nn.positions(arguments["x"], arguments["limit"])
            return self.batch["positions"]
        if primitive is attention_primitive:
            options = replace(arguments["options"], documents=None, ends=self.batch["ends"])
            return primitive(**{**arguments, "options": options})
        if primitive is along_row_primitive and not knows_pairs(arguments["fn"]):
            raise UserError(
                "This model mixes positions by ft.nn.along_row, so a pair's second reply would see its first. "
                "Preference pairs need a model that mixes them by attention alone."
            )
        return primitive(**arguments)
