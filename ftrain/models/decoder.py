"""What the decoder families share: their common sizes, and the chain embed, blocks, head."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.param import Param
from ftrain.core.tree import Tree

MAX_LAYERS = 4096


@dataclass(frozen=True, kw_only=True)
class Decoder(ABC):
    layers: int = 4
    width: int = 256
    heads: int = 4
    ffn: int | None = None
    vocab: int = 259
    tie: bool = False
    dropout: float = 0.0
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "dropout" and type(value) in (int, float) and not value > 0:
                raise UserError(f"The model's {name} must be above 0, not {value}.")
        if self.layers > MAX_LAYERS:
            raise UserError(f"layers = {self.layers} is past the limit of {MAX_LAYERS}.")
        if not 0 <= self.dropout < 1:
            raise UserError(f"dropout must be at least 0 and below 1, not {self.dropout}.")

    @property
    def head_size(self) -> int:
        if self.width % self.heads:
            raise UserError(f"heads = {self.heads} must divide width = {self.width}.")
        return self.width // self.heads

    @abstractmethod
    def build(self) -> Model: ...


def chain(c: Decoder, params: dict[str, Tree[Param]], embed: Callable, block: Callable, head: Callable) -> Model:
    """The embedding reads all that is neither "blocks" nor "norm". Tying is reading one tensor twice."""
    tables = {name: name for name in params if name not in ("blocks", "norm")}
    if not c.tie:
        params = params | {"head": Param(vocab=c.vocab, embed=c.width)}
    each_block = partial(block, c)
    pieces = [
        Piece(partial(embed, c), tables, cost=0),
        *(Piece(each_block, f"blocks.{layer}") for layer in range(c.layers)),
        Piece(partial(head, c), {"norm": "norm", "head": "embed" if c.tie else "head"}),
    ]
    return Model(params, pieces, config=c)
